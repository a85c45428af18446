#pragma once

#include "comm/exchange.h"
#include "core/gemm_problem.h"
#include "core/row_problem.h"

namespace samebits::cpu {

void gemm(const GemmProblem& problem);
void rows(const RowProblem& problem);
void collective(const HeapHandle& heap, const Collective& call);

}  // namespace samebits::cpu
