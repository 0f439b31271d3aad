// A CPU model of the part of Ascend C that our kernels use, as Atlas A2 (the 910B) has it.
//
// Names and signatures are the vendor's. One thing differs: where the vendor takes a repeat or
// buffer count as a uint8_t argument, which would wrap without a word, the model takes a wide
// integer and checks it. The headers only describe an instruction; ../src checks and runs it.
#pragma once

#include "ascend_model/copies.h"
#include "ascend_model/cube.h"
#include "ascend_model/elementwise.h"
#include "ascend_model/language.h"
#include "ascend_model/queues.h"
#include "ascend_model/rearrangement.h"
#include "ascend_model/reduction.h"
#include "ascend_model/selection.h"
#include "ascend_model/synchronization.h"
#include "ascend_model/tensors.h"
