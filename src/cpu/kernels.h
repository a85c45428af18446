#pragma once

#include "comm/exchange.h"
#include "core/attention_problem.h"
#include "core/expert_problems.h"
#include "core/gemm_problem.h"
#include "core/gradient_problem.h"
#include "core/linear_attention_step.h"
#include "core/rope_problem.h"
#include "core/row_problem.h"
#include "core/sample_problem.h"
#include "core/training_step.h"

namespace samebits::cpu {

void gemm(const GemmProblem& problem);
void grouped_gemm(const GroupedProblem& problem);
void expert_step(const ExpertStep& step);
void linear_attention_step(const LinearAttentionStep& step);
void rows(const RowProblem& problem);
void sum_parts(const PartsProblem& problem);
void rope(const RopeProblem& problem);
void sample(const SampleProblem& problem);
void score(const ScoreProblem& problem);
void attention(const AttentionProblem& problem);
void row_gradients(const RowGradientProblem& problem);
void embedding_gradient(const EmbeddingGradientProblem& problem);
void attention_gradients(const AttentionGradientProblem& problem);
void training_step(const TrainingStep& step);
// Does a collective's work on one piece.
void combine(const Piece& piece);

}  // namespace samebits::cpu
