// The command's own checks can fail. The kernels never give them cause, so here they are given it.
#include "cli/check.h"
#include "cli/laws.h"
#include "cli/oracle.h"
#include "cli/pipeline_report.h"
#include "cli/report.h"
#include "cli/text.h"
#include "cpp/support.h"

#ifdef SAMEBITS_WITH_CUDA
#include "cuda/backend.h"
#endif

namespace samebits::test {
namespace {

TEST(Command, OneWrongBitChangesTheDigestAndFailsVerification) {
  const cli::Layer layer{.m = 5, .n = 24, .k = 64};
  const cli::Inputs inputs = cli::make_inputs(layer, std::nullopt);
  cli::JobResult result = cli::run_job(layer, inputs, 4, {});
  const cli::ScalarOracle oracle(layer, inputs);
  for (const View& part : {result.output.data.view(), result.output.scale.view()}) {
    EXPECT_EQ(oracle.first_difference(result.output), std::nullopt);
    EXPECT_EQ(result.output.digest(), result.digest);
    auto& byte = *static_cast<unsigned char*>(part.narrow(0, 3, 1).data);
    byte ^= 1U;
    EXPECT_EQ(oracle.first_difference(result.output), 3);
    EXPECT_NE(result.output.digest(), result.digest);
    byte ^= 1U;
  }
}

TEST(Command, FailsIfAnyBitsDiffer) {
  cli::Report report;
  report.runs = {{1, "a", true, 0, 0, {}}, {2, "a", true, 0, 0, {}}};
  EXPECT_EQ(report.failure(), std::nullopt);
  report.runs[1].wrong_row = 7;
  EXPECT_EQ(report.failure(), "on world size 2, row 7 differs from the scalar arithmetic");
  report.runs[1].digest.push_back('b');
  EXPECT_EQ(report.failure(), "world sizes 1 and 2 give different digests");
  EXPECT_FALSE(report.same_bits());
  report.runs[1].ranks_agree = false;
  EXPECT_EQ(report.failure(), "the 2 ranks gathered different rows");
}

TEST(Command, OneWrongBitFailsThePipeline) {
  const cli::Pipeline pipeline{.m = 7, .n = 24, .world_size = 3, .fp8_out = true};
  const cli::PipelineInputs inputs(pipeline);
  cli::PipelineReport report{pipeline, {}, {}, cli::run_pipeline(pipeline, inputs, {}, {}), {}};
  const auto failure = [&] {
    report.check = cli::check_pipeline(pipeline, inputs, report.result.output);
    return report.failure();
  };
  for (const View& part : {report.result.output.data.view().narrow(0, 4, 1),
                           report.result.output.scale.view().narrow(0, 1, 1)}) {
    EXPECT_EQ(failure(), std::nullopt);
    *static_cast<unsigned char*>(part.data) ^= 1U;
    EXPECT_EQ(failure(), "the rows of rank 1 differ from the scalar arithmetic");
    *static_cast<unsigned char*>(part.data) ^= 1U;
  }
  report.result.same_bits = false;
  EXPECT_EQ(failure(), "the fused kernel, the stages and the ranks do not all agree");
}

TEST(Command, CheckNamesACaseWhoseDigestHasChanged) {
  cli::Case changed = cli::stored_cases().front();
  const std::vector devices = {Device::cpu()};
  EXPECT_EQ(cli::try_release_law({&changed, 1}, devices).broken_by, "");
  changed.digest = "0";
  EXPECT_EQ(cli::try_release_law({&changed, 1}, devices).broken_by, changed.name() + " on cpu");
}

TEST(Command, CheckPutsARankOnEachGpuOfAKind) {
  std::vector<DeviceInfo> infos(5);
  for (int i = 0; i < 4; ++i) {
    infos[i + 1].device = Device::cuda(i);
    infos[i + 1].instruction_set = i == 2 ? "sm_80 mma.sync" : "sm_90a wgmma";
  }
  std::string all;
  for (const cli::Placement& placement : cli::placements(infos))
    all += cli::to_string(placement) + " ";
  EXPECT_EQ(all, "cpu cuda:0 cuda:1 cuda:2 cuda:3 cuda:0+cuda:1+cuda:3 ");

  const cli::Placement five(5, Device::cpu());
  const cli::Verdict verdict = cli::try_rank_law({&five, 1});
  EXPECT_EQ(verdict.broken_by, "");
  EXPECT_EQ(verdict.comparisons, 3 * 5 * (1 + 3 + 32));
}

#ifdef SAMEBITS_WITH_CUDA
class GpuCommand : public OnTarget {};

TEST_P(GpuCommand, PortableKernelsKeepEveryLaw) {
  std::string said;
  gpu::force_portable(0, true);
  EXPECT_NO_THROW(cli::check_laws({device()}, [&](std::string_view line) { said += line; }));
  gpu::force_portable(0, false);
  for (const char* words :
       {"batch    holds", "rank     holds", "split    holds", "fusion   holds", "device   holds",
        "release  holds", "training holds", "not tried on cuda:0: FP8 products"}) {
    EXPECT_NE(said.find(words), std::string::npos) << said;
  }
}

SAMEBITS_RUN_ON(GpuCommand, std::vector<std::string>{"cuda"});
#endif

TEST(Command, ShowsControlCharactersAndKeepsText) {
  EXPECT_EQ(cli::printable("a\x1B[2J\n\xC2\x9B\xFF"), "a\\x1b[2J\\x0a\\xc2\\x9b\\xff");
  EXPECT_EQ(cli::printable("poids-é-重み"), "poids-é-重み");
}

}  // namespace
}  // namespace samebits::test
