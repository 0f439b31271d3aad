// Stands in for CANN's runtime: it runs a launch on the CPU model, and keeps the thread's last
// error.
#include <cstdint>

extern "C" {

const char* ascend_model_launch(void (*kernel)(const void*), const void* parameters, int64_t blocks,
                                bool cube, bool reverse, bool fused, int64_t* counts);

static thread_local const char* message = nullptr;
static thread_local int last_error = 0;
void* mock_last_stream = nullptr;

void mock_launch(void (*kernel)(const void*), const void* parameters, unsigned blocks, void* stream,
                 bool cube) {
  int64_t counts[16];
  mock_last_stream = stream;
  if (const char* fault =
          ascend_model_launch(kernel, parameters, blocks, cube, false, true, counts)) {
    message = fault;
    last_error = 507035;
  }
}

void mock_leave_error() { last_error = 1; }

int aclrtGetLastError(int level) {
  const int code = level == 0 ? last_error : -1;
  last_error = 0;
  return code;
}

const char* aclGetRecentErrMsg() { return message; }
}
