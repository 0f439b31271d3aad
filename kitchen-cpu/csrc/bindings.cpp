// The Python module. A Launch holds the descriptors of one cache entry, so a call adds only
// pointers.
#include <nanobind/nanobind.h>

#include <cstdint>
#include <iterator>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/call.h"
#include "runtime/dot_unit.h"
#include "runtime/memory.h"
#include "runtime/threads.h"

namespace nb = nanobind;

namespace kitchen::cpu {
namespace {

// Below this many elements, handing the GIL over costs more than the kernel does.
constexpr Index kElementsWorthTheGil = 2048;
// A smaller output usually gets memory that is mapped already, and the advice takes up to 40 us.
constexpr Index kBytesWorthAdvice = 8 << 20;

// PyTorch's dtype objects in the order of DType, its tensor type and one method. They live for
// ever.
constexpr const char* kDTypeNames[] = {nullptr, "float32",       "float16",     "bfloat16",
                                       "int32", "int64",         "bool",        "int8",
                                       "uint8", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"};
constexpr int kDTypes = std::size(kDTypeNames);
PyObject* torch_dtypes[kDTypes];
PyTypeObject* tensor_type;
PyCFunction data_ptr;

DType dtype_of(nb::handle dtype) {
  for (int code = 1; code < kDTypes; ++code) {
    if (torch_dtypes[code] == dtype.ptr()) {
      return static_cast<DType>(code);
    }
  }
  throw nb::type_error("the kernels do not take this dtype");
}

// Reads a tuple or a torch.Size into the end of `values`.
void read_axes(nb::handle sequence, Index (&values)[kRank], Index padding) {
  const Py_ssize_t rank = PyTuple_Size(sequence.ptr());
  if (rank < 0) {
    throw nb::python_error();
  }
  if (rank > kRank) {
    throw nb::value_error("the kernels take at most 8 axes");
  }
  for (Py_ssize_t axis = 0; axis < kRank; ++axis) {
    const Py_ssize_t own = axis - (kRank - rank);
    values[axis] = own < 0 ? padding : PyLong_AsLongLong(PyTuple_GetItem(sequence.ptr(), own));
    if (values[axis] == -1) {
      throw nb::python_error();
    }
  }
}

Tensor describe(nb::handle meta) {
  Tensor tensor{};
  if (!meta.is_none()) {
    const auto fields = nb::cast<nb::tuple>(meta);
    read_axes(fields[0], tensor.shape, 1);
    read_axes(fields[1], tensor.strides, 0);
    tensor.dtype = dtype_of(fields[2]);
    for (int axis = 0; axis < kRank; ++axis) {
      tensor.strides[axis] *= tensor.shape[axis] != 1;
    }
  }
  return tensor;
}

// Calls Tensor.data_ptr() without looking the method up, which takes longer than the call.
char* address_of(nb::handle tensor) {
  if (!PyObject_TypeCheck(tensor.ptr(), tensor_type)) {
    throw std::invalid_argument("a launch takes tensors");
  }
  const nb::object address = nb::steal(data_ptr(tensor.ptr(), nullptr));
  if (!address.is_valid()) {
    throw nb::python_error();
  }
  return static_cast<char*>(PyLong_AsVoidPtr(address.ptr()));
}

struct Kernel {
  KernelFunction* function;
};

class Launch {
 public:
  Launch(Kernel kernel, const nb::tuple& inputs, const nb::tuple& outputs, const nb::tuple& scalars)
      : function_(kernel.function), input_count_(inputs.size()) {
    if (inputs.size() + outputs.size() > kMaxTensors || scalars.size() > kMaxScalars) {
      throw nb::value_error("too many arguments for a kernel");
    }
    tensors_.reserve(inputs.size() + outputs.size());
    for (const nb::tuple& metas : {inputs, outputs}) {
      for (nb::handle meta : metas) {
        elements_ += tensors_.emplace_back(describe(meta)).numel();
      }
    }
    for (std::size_t index = 0; index < scalars.size(); ++index) {
      const nb::handle scalar = scalars[index];
      scalars_[index] =
          scalar.is_none() ? std::numeric_limits<double>::quiet_NaN() : nb::cast<double>(scalar);
    }
  }

  void operator()(const nb::tuple& arguments) const {
    if (arguments.size() != tensors_.size()) {
      throw std::invalid_argument("the launch was prepared for another number of tensors");
    }
    Call call;
    for (std::size_t index = 0; index < kMaxTensors; ++index) {
      Tensor& tensor = call.tensors[index];
      if (index >= tensors_.size()) {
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
    const nb::gil_scoped_release release;
    for (std::size_t index = input_count_; index < tensors_.size(); ++index) {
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
  std::size_t input_count_;
  std::vector<Tensor> tensors_;
  double scalars_[kMaxScalars] = {};
  Index elements_ = 0;
};

// A slot skips nanobind's overload resolution, which would double the time of a tiny launch.
PyObject* call_launch(PyObject* self, PyObject* arguments, PyObject*) {
  try {
    if (!nb::inst_ready(self)) {
      throw std::invalid_argument("the launch was not initialised");
    }
    (*nb::inst_ptr<Launch>(self))(nb::borrow<nb::tuple>(arguments));
    return nb::none().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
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

PyType_Slot launch_slots[] = {{Py_tp_call, reinterpret_cast<void*>(call_launch)}, {0, nullptr}};

nb::list instruction_sets() {
  nb::list names;
  for (const InstructionSet* set = kInstructionSets; set->name; ++set) {
    if (set->runs_here()) {
      names.append(set->name);
    }
  }
  return names;
}

nb::list kernel_names() {
  nb::list names;
  for (const NamedKernel* kernel = kInstructionSets->kernels; kernel->name; ++kernel) {
    names.append(kernel->name);
  }
  return names;
}

Kernel find(const char* instruction_set, const char* name) {
  KernelFunction* function = find_kernel(instruction_set, name);
  if (!function) {
    throw nb::value_error(
        (std::string("there is no ") + instruction_set + " kernel named " + name).c_str());
  }
  return {function};
}

}  // namespace
}  // namespace kitchen::cpu

NB_MODULE(_native, module) {
  using namespace kitchen::cpu;

  const nb::module_ torch = nb::module_::import_("torch");
  for (int code = 1; code < kDTypes; ++code) {
    torch_dtypes[code] = nb::object(torch.attr(kDTypeNames[code])).release().ptr();
  }
  const nb::object tensor = torch.attr("_C").attr("TensorBase");
  tensor_type = reinterpret_cast<PyTypeObject*>(nb::object(tensor).release().ptr());
  const nb::object method = tensor.attr("data_ptr").attr("__get__")(torch.attr("Tensor")());
  if (PyCFunction_GetFlags(method.ptr()) != METH_NOARGS) {
    throw nb::import_error("Tensor.data_ptr of this PyTorch is not a plain method");
  }
  data_ptr = PyCFunction_GetFunction(method.ptr());

  // Launches live in the dispatcher's caches until the interpreter ends, which is no leak.
  nb::set_leak_warnings(false);
  nb::class_<Kernel>(module, "Kernel");
  nb::class_<Launch>(module, "Launch", nb::type_slots(launch_slots))
      .def(nb::init<Kernel, const nb::tuple&, const nb::tuple&, const nb::tuple&>());
  module.def("instruction_sets", instruction_sets);
  module.def("kernel_names", kernel_names);
  module.def("find", find);
  module.def("dot_unit", [](int lanes) { return static_cast<int>(dot_unit(lanes)); });
  module.def("limit_dot_unit", [](int best) { limit_dot_unit(static_cast<DotUnit>(best)); });
  module.def("use_thread_pool", [](std::uintptr_t parallel_for, std::uintptr_t thread_count) {
    use_thread_pool({reinterpret_cast<decltype(ThreadPool::parallel_for)>(parallel_for),
                     reinterpret_cast<decltype(ThreadPool::thread_count)>(thread_count)});
  });
}
