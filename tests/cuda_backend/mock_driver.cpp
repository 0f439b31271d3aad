// A driver with two devices that runs nothing. It holds its callers to the documented rules, and
// keeps the last launch. The NVIDIA half is compiled against the vendor's own declarations.
#include <cuda.h>

#include <cstring>
#include <string>

namespace {

struct Kernel {
  CUcontext context;
  std::string name;
  int shared_bytes = 48 << 10;
};

constexpr int kMostShared = 100 << 10;

// Handles have high bits set, which a binding that takes them for 32-bit integers would lose.
CUcontext primary(int device) { return reinterpret_cast<CUcontext>((1ull << 40) + device); }

bool initialised = false;
thread_local CUcontext current = nullptr;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

}  // namespace

struct Last {
  unsigned long long stream, device, blocks, threads, shared_bytes, loads, words[64];
  char name[64];
} last;
int next_error;

CUresult cuInit(unsigned flags) {
  return (initialised = !flags) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuDriverGetVersion(int* version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal + 100;  // A device is a handle too.
  return !initialised  ? CUDA_ERROR_NOT_INITIALIZED
         : ordinal < 2 ? CUDA_SUCCESS
                       : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = primary(device - 100), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = kMostShared;
  const bool known = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
  return known && device >= 100 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

// A capture is always under way.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  const bool is_real = std::memcmp(image, "\177ELF", 4) == 0;
  if (!current || (!is_real && std::memcmp(image, "code\0", 5) != 0)) {
    return current ? CUDA_ERROR_INVALID_IMAGE : CUDA_ERROR_INVALID_CONTEXT;
  }
  ++last.loads;
  *module = reinterpret_cast<CUmodule>(
      new Kernel{current, is_real ? "kitchen_add_float" : static_cast<const char*>(image) + 5});
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = reinterpret_cast<CUfunction>(module);
  return reinterpret_cast<Kernel*>(module)->name == name ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  reinterpret_cast<Kernel*>(function)->shared_bytes = value;
  const bool known = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  return known && value <= kMostShared ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  const Kernel& kernel = *reinterpret_cast<Kernel*>(function);
  if (kernel.context != current || capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL) {
    return CUDA_ERROR_INVALID_HANDLE;
  }
  if (grid_y * grid_z * block_y * block_z != 1 || extra ||
      shared_bytes > unsigned(kernel.shared_bytes)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  last.stream = reinterpret_cast<unsigned long long>(stream);
  last.device = current == primary(1);
  last.blocks = blocks, last.threads = threads, last.shared_bytes = shared_bytes;
  std::memcpy(last.words, parameters[0], 56 * sizeof *last.words);  // No struct in use is shorter.
  std::strcpy(last.name, kernel.name.c_str());
  return static_cast<CUresult>(next_error);
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_ASSERT ? "CUDA_ERROR_ASSERT" : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_ASSERT ? "device-side assert triggered" : nullptr;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// HIP has a current device in place of a context, and no limit to raise.
extern "C" {
int hipDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
int hipGetDevice(int* device) { return *device = current == primary(1), 0; }
int hipSetDevice(int device) { return cuCtxSetCurrent(primary(device)); }
const char* hipGetErrorName(int error) {
  return error == 710 ? "hipErrorAssert" : "hipErrorUnknown";
}
const char* hipGetErrorString(int) { return "device-side assert triggered"; }

int hipThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return cuThreadExchangeStreamCaptureMode(mode);
}

int hipModuleLoadData(CUmodule* module, const void* image) {
  return cuModuleLoadData(module, image);
}

int hipModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  reinterpret_cast<Kernel*>(module)->shared_bytes = 64 << 10;
  return cuModuleGetFunction(function, module, name);
}

int hipModuleLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                          unsigned threads, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, CUstream stream, void** parameters, void** extra) {
  current = current ? current : primary(0);
  return cuLaunchKernel(function, blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes,
                        stream, parameters, extra);
}
}
