// The Python module. It keeps to CPython's stable ABI, so one build serves every version. A Launch
// holds the descriptors of one cache entry, so a call adds only pointers.
#include <Python.h>

#include <cstdint>
#include <iterator>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/call.h"
#include "runtime/dot_unit.h"
#include "runtime/memory.h"
#include "runtime/openmp.h"
#include "runtime/threads.h"

namespace kitchen::cpu {
namespace {

// Below this many elements, handing the GIL over costs more than the kernel does.
constexpr Index kElementsWorthTheGil = 2048;
// A smaller output usually gets memory that is mapped already, and the advice takes up to 40 us.
constexpr Index kBytesWorthAdvice = 8 << 20;

// Thrown when Python's exception is set already.
struct PythonError {};

[[noreturn]] void fail(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw PythonError{};
}

// Passes on the result of a function of Python's, unless it is `failure` and an exception is set.
template <class T>
T checked(T result, T failure = T{}) {
  if (result == failure && PyErr_Occurred()) {
    throw PythonError{};
  }
  return result;
}

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

Object own(PyObject* result) { return Object(checked(result)); }

// Py_RETURN_NONE in the headers of 3.12 and 3.13 adds no reference, but 3.11 needs one.
PyObject* none() { return Py_NewRef(Py_None); }

Object attribute(const Object& object, const char* name) {
  return own(PyObject_GetAttrString(object.get(), name));
}

// No exception of C++ may reach the interpreter.
template <auto function, class... Arguments>
PyObject* guarded(Arguments... arguments) {
  try {
    return function(arguments...);
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  // When the interpreter has ended, this call ends a daemon thread by unwinding its stack.
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

// PyTorch's dtype objects in the order of DType, its tensor type and one method. They live for
// ever.
constexpr const char* kDTypeNames[] = {nullptr, "float32",       "float16",     "bfloat16",
                                       "int32", "int64",         "bool",        "int8",
                                       "uint8", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"};
constexpr int kDTypes = std::size(kDTypeNames);
PyObject* torch_dtypes[kDTypes];
PyTypeObject* tensor_type;
PyCFunction data_ptr;

void look_up_torch() {
  const Object torch = own(PyImport_ImportModule("torch"));
  for (int code = 1; code < kDTypes; ++code) {
    torch_dtypes[code] = attribute(torch, kDTypeNames[code]).release();
  }
  Object base = attribute(attribute(torch, "_C"), "TensorBase");
  const Object tensor = own(PyObject_CallMethod(torch.get(), "Tensor", nullptr));
  const Object method =
      own(PyObject_CallMethod(attribute(base, "data_ptr").get(), "__get__", "O", tensor.get()));
  if (PyCFunction_GetFlags(method.get()) != METH_NOARGS) {
    fail(PyExc_ImportError, "Tensor.data_ptr of this PyTorch is not a plain method");
  }
  data_ptr = PyCFunction_GetFunction(method.get());
  tensor_type = reinterpret_cast<PyTypeObject*>(base.release());
}

DType dtype_of(PyObject* dtype) {
  for (int code = 1; code < kDTypes; ++code) {
    if (torch_dtypes[code] == dtype) {
      return static_cast<DType>(code);
    }
  }
  fail(PyExc_TypeError, "the kernels do not take this dtype");
}

Py_ssize_t length_of(PyObject* tuple) {
  if (!PyTuple_Check(tuple)) {
    fail(PyExc_TypeError, "a launch is prepared from tuples");
  }
  return PyTuple_Size(tuple);
}

// Reads a tuple or a torch.Size into the end of `values`.
void read_axes(PyObject* tuple, Index (&values)[kRank], Index padding) {
  const Py_ssize_t rank = length_of(tuple);
  if (rank > kRank) {
    fail(PyExc_ValueError, "the kernels take at most 8 axes");
  }
  for (Py_ssize_t axis = 0; axis < kRank; ++axis) {
    const Py_ssize_t given = axis - (kRank - rank);
    values[axis] =
        given < 0 ? padding : checked(PyLong_AsLongLong(PyTuple_GetItem(tuple, given)), -1LL);
  }
}

Tensor describe(PyObject* meta) {
  Tensor tensor{};
  if (meta != Py_None) {
    if (length_of(meta) < 3) {
      fail(PyExc_TypeError, "a tensor is described by its shape, strides and dtype");
    }
    read_axes(PyTuple_GetItem(meta, 0), tensor.shape, 1);
    read_axes(PyTuple_GetItem(meta, 1), tensor.strides, 0);
    tensor.dtype = dtype_of(PyTuple_GetItem(meta, 2));
    for (int axis = 0; axis < kRank; ++axis) {
      tensor.strides[axis] *= tensor.shape[axis] != 1;
    }
  }
  return tensor;
}

// Calls Tensor.data_ptr() without looking the method up, which takes longer than the call.
char* address_of(PyObject* tensor) {
  if (!PyObject_TypeCheck(tensor, tensor_type)) {
    throw std::invalid_argument("a launch takes tensors");
  }
  return static_cast<char*>(PyLong_AsVoidPtr(own(data_ptr(tensor, nullptr)).get()));
}

class Launch {
 public:
  Launch(KernelFunction* function, PyObject* inputs, PyObject* outputs, PyObject* scalars)
      : function_(function), input_count_(length_of(inputs)) {
    const Py_ssize_t count = input_count_ + length_of(outputs), scalar_count = length_of(scalars);
    if (count > kMaxTensors || scalar_count > kMaxScalars) {
      fail(PyExc_ValueError, "too many arguments for a kernel");
    }
    tensors_.reserve(count);
    for (Py_ssize_t index = 0; index < count; ++index) {
      PyObject* const meta = index < input_count_ ? PyTuple_GetItem(inputs, index)
                                                  : PyTuple_GetItem(outputs, index - input_count_);
      elements_ += tensors_.emplace_back(describe(meta)).numel();
    }
    for (Py_ssize_t index = 0; index < scalar_count; ++index) {
      PyObject* const scalar = PyTuple_GetItem(scalars, index);
      scalars_[index] = scalar == Py_None ? std::numeric_limits<double>::quiet_NaN()
                                          : checked(PyFloat_AsDouble(scalar), -1.0);
    }
  }

  void operator()(PyObject* const* arguments, Py_ssize_t count) const {
    if (count != std::ssize(tensors_)) {
      throw std::invalid_argument("the launch was prepared for another number of tensors");
    }
    Call call;
    for (Py_ssize_t index = 0; index < kMaxTensors; ++index) {
      Tensor& tensor = call.tensors[index];
      if (index >= count) {
        tensor.dtype = DType::kAbsent;
        continue;
      }
      tensor = tensors_[index];
      tensor.data = tensor.present() ? address_of(arguments[index]) : nullptr;
      if (!tensor.data && tensor.numel() > 0) {
        throw std::runtime_error("tensor argument " + std::to_string(index) + " has no memory");
      }
    }
    for (int index = 0; index < kMaxScalars; ++index) {
      call.scalars[index] = scalars_[index];
    }
    if (elements_ < kElementsWorthTheGil) {
      run_kernel(function_, call);
      return;
    }
    const WithoutGil released;
    for (Py_ssize_t index = input_count_; index < count; ++index) {
      const Tensor& output = call.tensors[index];
      if (const Index bytes = output.numel() * item_size(output.dtype);
          bytes >= kBytesWorthAdvice) {
        advise_huge_pages(output.data, bytes);
      }
    }
    run_kernel(function_, call);
  }

 private:
  KernelFunction* function_;
  Py_ssize_t input_count_;
  std::vector<Tensor> tensors_;
  double scalars_[kMaxScalars] = {};
  Index elements_ = 0;
};

// Python gets a Launch as a built-in function that is bound to a capsule. Unlike an object with
// __call__, that takes its arguments without a tuple. The capsule has no name to be compared.
Launch* launch_in(PyObject* capsule) {
  return static_cast<Launch*>(PyCapsule_GetPointer(capsule, nullptr));
}

PyObject* call_launch(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  (*launch_in(capsule))(arguments, count);
  return none();
}

template <PyObject* function(PyObject*, PyObject* const*, Py_ssize_t)>
PyMethodDef fast_method(const char* name) {
  const auto pointer = &guarded<function, PyObject*, PyObject* const*, Py_ssize_t>;
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(pointer)), METH_FASTCALL,
          nullptr};
}

template <PyObject* function(PyObject*, PyObject*)>
PyMethodDef method(const char* name, int flags = METH_VARARGS) {
  return {name, guarded<function, PyObject*, PyObject*>, flags, nullptr};
}

template <class... Targets>
void parse(PyObject* arguments, const char* format, Targets&... targets) {
  checked(PyArg_ParseTuple(arguments, format, &targets...));
}

constexpr char kKernelCapsule[] = "kitchen_cpu._native.Kernel";
PyMethodDef launch_method = fast_method<call_launch>("launch");

PyObject* prepare(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 4 || !PyCapsule_IsValid(arguments[0], kKernelCapsule)) {
    fail(PyExc_TypeError, "a launch is prepared from a kernel, inputs, outputs and scalars");
  }
  void* const kernel = PyCapsule_GetPointer(arguments[0], kKernelCapsule);
  auto launch = std::make_unique<Launch>(reinterpret_cast<KernelFunction*>(kernel), arguments[1],
                                         arguments[2], arguments[3]);
  const Object capsule =
      own(PyCapsule_New(launch.get(), nullptr, [](PyObject* dying) { delete launch_in(dying); }));
  launch.release();
  return PyCFunction_NewEx(&launch_method, capsule.get(), nullptr);
}

PyObject* find(PyObject*, PyObject* arguments) {
  const char *instruction_set, *name;
  parse(arguments, "ss:find", instruction_set, name);
  KernelFunction* const function = find_kernel(instruction_set, name);
  if (!function) {
    return PyErr_Format(PyExc_ValueError, "there is no %s kernel named %s", instruction_set, name);
  }
  return PyCapsule_New(reinterpret_cast<void*>(function), kKernelCapsule, nullptr);
}

void append(const Object& list, const char* text) {
  checked(PyList_Append(list.get(), own(PyUnicode_FromString(text)).get()), -1);
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  Object names = own(PyList_New(0));
  for (const InstructionSet* set = kInstructionSets; set->name; ++set) {
    if (set->runs_here()) {
      append(names, set->name);
    }
  }
  return names.release();
}

PyObject* kernel_names(PyObject*, PyObject*) {
  Object names = own(PyList_New(0));
  for (const NamedKernel* kernel = kInstructionSets->kernels; kernel->name; ++kernel) {
    append(names, kernel->name);
  }
  return names.release();
}

PyObject* get_dot_unit(PyObject*, PyObject* arguments) {
  int lanes;
  parse(arguments, "i:dot_unit", lanes);
  return PyLong_FromLong(static_cast<int>(dot_unit(lanes)));
}

PyObject* set_dot_unit_limit(PyObject*, PyObject* arguments) {
  int best;
  parse(arguments, "i:limit_dot_unit", best);
  limit_dot_unit(static_cast<DotUnit>(best));
  return none();
}

// Sets each pointer to a function from an address in the arguments.
template <class... Functions>
void parse_addresses(PyObject* arguments, Functions*&... functions) {
  if (PyTuple_Size(arguments) != sizeof...(functions)) {
    fail(PyExc_TypeError, "each function needs one address");
  }
  Py_ssize_t index = 0;
  const auto next = [&] { return checked(PyLong_AsVoidPtr(PyTuple_GetItem(arguments, index++))); };
  ((functions = reinterpret_cast<Functions*>(next())), ...);
}

PyObject* set_thread_pool(PyObject*, PyObject* arguments) {
  ThreadPool pool;
  parse_addresses(arguments, pool.parallel_for, pool.thread_count);
  use_thread_pool(pool);
  return none();
}

PyObject* set_openmp(PyObject*, PyObject* arguments) {
  OpenMp runtime;
  parse_addresses(arguments, runtime.thread_count, runtime.team_size, runtime.member,
                  runtime.gnu_fork, runtime.llvm_fork);
  use_thread_pool(pool_of(runtime));
  return none();
}

PyMethodDef methods[] = {
    fast_method<prepare>("Launch"),
    method<find>("find"),
    method<instruction_sets>("instruction_sets", METH_NOARGS),
    method<kernel_names>("kernel_names", METH_NOARGS),
    method<get_dot_unit>("dot_unit"),
    method<set_dot_unit_limit>("limit_dot_unit"),
    method<set_thread_pool>("use_thread_pool"),
    method<set_openmp>("use_openmp"),
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

PyObject* create_module() {
  look_up_torch();
  return PyModule_Create(&definition);
}

}  // namespace
}  // namespace kitchen::cpu

PyMODINIT_FUNC PyInit__native() { return kitchen::cpu::guarded<kitchen::cpu::create_module>(); }
