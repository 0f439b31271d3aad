// The start and end of a block, for its TPipe and queues.
#pragma once

namespace ascend_model {

void ResetQueues();
void CheckQueuesAreIdle();

}  // namespace ascend_model
