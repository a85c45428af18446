#pragma once

#include "comm/exchange.h"
#include "core/attention_problem.h"
#include "core/gemm_problem.h"
#include "core/rope_problem.h"
#include "core/row_problem.h"
#include "core/sample_problem.h"

namespace samebits::cpu {

void gemm(const GemmProblem& problem);
void rows(const RowProblem& problem);
void sum_parts(const PartsProblem& problem);
void rope(const RopeProblem& problem);
void sample(const SampleProblem& problem);
void attention(const AttentionProblem& problem);
// Does a collective's work on one piece.
void combine(const Piece& piece);

}  // namespace samebits::cpu
