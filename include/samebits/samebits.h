#pragma once

#include "samebits/activation.h"
#include "samebits/device.h"
#include "samebits/error.h"
#include "samebits/group.h"
#include "samebits/matmul.h"
#include "samebits/norm.h"
#include "samebits/quantize.h"
#include "samebits/reduce.h"
#include "samebits/scalar.h"
#include "samebits/softmax.h"
#include "samebits/tensor.h"
#include "samebits/view.h"
