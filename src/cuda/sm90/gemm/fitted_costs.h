// The constants of the cost model, fitted to timings of many plans on an H200 and, for kPlainCosts,
// an H100. benchmarks/cost_model times the plans again, and prints new tables in this form.
#pragma once

#include "cuda/sm90/gemm/cost_model.h"

namespace samebits::gpu {

inline constexpr Costs kPlainCosts{
    .step_per_shared_row = 0.146,
    .step_per_weight_row = 0.0061,
    .step_per_activation_row = 0.0019,
    .step_per_scattered_activation_row = 0.0023,
    .load_latency = 1060,
    .one_consumer_step = 0,
    .one_consumer_step_per_column = 0,
    .two_consumer_step = 0,
    .two_consumer_step_per_column = 0,
    .tile_per_shard = 375,
    .tile_per_parked_column = 11.3,
    .tile_per_stored_column = 1.9,
    .last_tile_per_chunk = 294,
    .last_tile_per_column = 6.9,
    .cluster_launch = 1830,
    .launch = 0,
};

inline constexpr Costs kFp8AtEndCosts{
    .step_per_shared_row = 0.189,
    .step_per_weight_row = 0.00542,
    .step_per_activation_row = 0.00197,
    .step_per_scattered_activation_row = 0.000295,
    .load_latency = 1600,
    .one_consumer_step = 14.5,
    .one_consumer_step_per_column = 0.501,
    .two_consumer_step = 24.1,
    .two_consumer_step_per_column = 0.581,
    .tile_per_shard = 942,
    .tile_per_parked_column = 9.15,
    .tile_per_stored_column = 1.17,
    .last_tile_per_chunk = 325,
    .last_tile_per_column = 0.37,
    .cluster_launch = 772,
    .launch = 6100,
};

inline constexpr Costs kFp8ByPanelCosts{
    .step_per_shared_row = 0.189,
    .step_per_weight_row = 0.0061,
    .step_per_activation_row = 0.00119,
    .step_per_scattered_activation_row = 0.000274,
    .load_latency = 587,
    .one_consumer_step = 21.3,
    .one_consumer_step_per_column = 0.554,
    .two_consumer_step = 20.5,
    .two_consumer_step_per_column = 1.02,
    .tile_per_shard = 805,
    .tile_per_parked_column = 7.72,
    .tile_per_stored_column = 6.08,
    .last_tile_per_chunk = 128,
    .last_tile_per_column = 0.24,
    .cluster_launch = 604,
    .launch = 7070,
};

inline constexpr Costs kFp8ByColumnCosts{
    .step_per_shared_row = 0.21,
    .step_per_weight_row = 0.00633,
    .step_per_activation_row = 0.00168,
    .step_per_scattered_activation_row = 0.000547,
    .load_latency = 672,
    .one_consumer_step = 10.7,
    .one_consumer_step_per_column = 1.1,
    .two_consumer_step = 10.5,
    .two_consumer_step_per_column = 1.76,
    .tile_per_shard = 718,
    .tile_per_parked_column = 6.51,
    .tile_per_stored_column = 4.72,
    .last_tile_per_chunk = 110,
    .last_tile_per_column = 0.475,
    .cluster_launch = 614,
    .launch = 6840,
};

inline constexpr Costs kMxfp8RowsCosts{
    .step_per_shared_row = 0.0888,
    .step_per_weight_row = 0.0135,
    .step_per_activation_row = 0.00164,
    .step_per_scattered_activation_row = 0.000687,
    .load_latency = 683,
    .one_consumer_step = 65.1,
    .one_consumer_step_per_column = 0.467,
    .two_consumer_step = 95.3,
    .two_consumer_step_per_column = 0.74,
    .tile_per_shard = 696,
    .tile_per_parked_column = 11.5,
    .tile_per_stored_column = 1.21,
    .last_tile_per_chunk = 481,
    .last_tile_per_column = 0.418,
    .cluster_launch = 1210,
    .launch = 6930,
};

inline constexpr Costs kMxfp8ColumnsCosts{
    .step_per_shared_row = 0.209,
    .step_per_weight_row = 0.0166,
    .step_per_activation_row = 0.00119,
    .step_per_scattered_activation_row = 0.000724,
    .load_latency = 692,
    .one_consumer_step = 10.3,
    .one_consumer_step_per_column = 1.34,
    .two_consumer_step = 15.1,
    .two_consumer_step_per_column = 1.86,
    .tile_per_shard = 308,
    .tile_per_parked_column = 11.3,
    .tile_per_stored_column = 2.48,
    .last_tile_per_chunk = 547,
    .last_tile_per_column = 21.3,
    .cluster_launch = 258,
    .launch = 7730,
};

}  // namespace samebits::gpu
