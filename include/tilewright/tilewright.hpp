#pragma once

#include "tilewright/attention.hpp"
#include "tilewright/context.hpp"
#include "tilewright/copy.hpp"
#include "tilewright/dtype.hpp"
#include "tilewright/elementwise.hpp"
#include "tilewright/error.hpp"
#include "tilewright/indexing.hpp"
#include "tilewright/matmul.hpp"
#include "tilewright/memory.hpp"
#include "tilewright/rows.hpp"
#include "tilewright/system.hpp"
#include "tilewright/tensor.hpp"
