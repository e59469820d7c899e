// Keeps the plans of ordinary calls, so that a model's layers can run again without Python.
#pragma once

#include "ops/plan.hpp"

namespace tilewright::python {

// Whether the calling thread is within Program.add.
bool is_keeping_plans();

// Takes over a plan that has run.
void keep_plan(Plan&& plan);

}  // namespace tilewright::python
