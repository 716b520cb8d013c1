// fstload._core: libfst's API, with the GIL released around whatever may wait.
#include <fmt/core.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "dlpack.hpp"
#include "fst/fst.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace fst::python {
namespace {

/// fstload.Tensor.
struct HeldTensor : Tensor {
  explicit HeldTensor(Tensor tensor) : Tensor(std::move(tensor)) {}
  HeldTensor(HeldTensor&&) = default;

  ~HeldTensor() {
    if (data.use_count() != 1) return;
    const nb::gil_scoped_release unlocked;  // freeing device memory waits for the device
    data.reset();
  }
};

/// Runs signal handlers, so that Ctrl-C cancels the work, and then `callback` unless it is None.
OnProgress watcher(nb::handle callback) {
  return [callback](const Progress& progress) {
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!callback.is_none()) callback(progress.stage, progress.done_bytes, progress.total_bytes);
  };
}

/// A TensorStream that can be closed, also while another thread waits in next.
class ClosableStream {
 public:
  explicit ClosableStream(TensorStream stream) : stream_(std::move(stream)) {}
  ClosableStream(ClosableStream&& other) noexcept : stream_(std::exchange(other.stream_, std::nullopt)) {}
  ~ClosableStream() { close(); }

  std::optional<HeldTensor> next() {
    if (!stream_) return std::nullopt;
    std::optional<Tensor> tensor;
    {
      TensorStream copy = *stream_;
      const nb::gil_scoped_release unlocked;
      tensor = TensorStream(std::move(copy)).next(watcher(nb::handle(Py_None)));
    }
    if (!tensor) return std::nullopt;
    return HeldTensor(std::move(*tensor));
  }

  [[nodiscard]] Report report() const { return stream_ ? stream_->report() : last_report_; }

  void close() {
    if (!stream_) return;
    last_report_ = stream_->report();
    auto closing = std::exchange(stream_, std::nullopt);
    const nb::gil_scoped_release unlocked;
    closing.reset();
  }

 private:
  std::optional<TensorStream> stream_;
  Report last_report_;
};

std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

Plan make_plan(const std::vector<nb::bytes>& encoded_paths,
               const std::vector<std::pair<std::string, nb::bytes>>& settings) {
  Options options;
  for (const auto& [name, value] : settings) options.set(name, text_of(value));
  std::vector<std::string> paths;
  paths.reserve(encoded_paths.size());
  for (const nb::bytes& path : encoded_paths) paths.push_back(text_of(path));
  const nb::gil_scoped_release unlocked;
  return Plan(Checkpoint(paths, options), options);
}

/// The report, and {rank: {name: tensor}}.
nb::tuple to_python(Report report, std::span<const Tensor> tensors) {
  nb::dict ranks;
  auto tensor = tensors.begin();
  for (const RankReport& rank : report.ranks) {
    nb::dict by_name;
    for (; tensor != tensors.end() && tensor->rank == rank.rank; ++tensor) {
      by_name[nb::str(tensor->name.data(), tensor->name.size())] = HeldTensor(*tensor);
    }
    ranks[nb::int_(rank.rank)] = by_name;
  }
  return nb::make_tuple(std::move(report), ranks);
}

nb::tuple load_plan(const Plan& plan, nb::handle progress) {
  Model model = [&] {
    const nb::gil_scoped_release unlocked;
    return plan.load(watcher(progress));
  }();
  const nb::tuple loaded = to_python(model.report(), model.tensors());
  // Destroying a model waits for the load's buffers to be freed, so Python keeps it while it makes its
  // objects.
  const nb::capsule keeper(new Model(std::move(model)), [](void* kept) noexcept {
    const nb::gil_scoped_release unlocked;
    delete static_cast<Model*>(kept);
  });
  return nb::make_tuple(loaded[0], loaded[1], keeper);
}

ClosableStream iterate_plan(const Plan& plan, std::string_view budget) {
  const auto bytes = parse_size(budget);
  if (!bytes || *bytes == 0) {
    fail(Failure::usage, "budget cannot be {}: give a number of bytes, or a size such as 4GiB.",
         quote(budget));
  }
  return ClosableStream([&] {
    const nb::gil_scoped_release unlocked;
    return plan.iterate(*bytes);
  }());
}

using IntPair = std::pair<int, int>;

/// No stream has to wait, since a tensor is complete before Python sees it.
nb::object export_tensor(const HeldTensor& tensor, nb::handle /*stream*/, std::optional<IntPair> max_version,
                         std::optional<IntPair> device, std::optional<bool> copy) {
  if (copy.value_or(false) || (device && *device != dlpack_device(tensor.device))) {
    throw nb::buffer_error("fstload shares tensors where they are; copy or move the array made from one.");
  }
  return dlpack_capsule(tensor, max_version && max_version->first >= 1);
}

void bind_tensor(nb::module_& module) {
  using T = const HeldTensor&;
  nb::class_<HeldTensor>(module, "Tensor", "A loaded tensor, for any library's from_dlpack.")
      .def_prop_ro("name", [](T t) { return t.name; })
      .def_prop_ro("dtype", [](T t) { return name_of(t.dtype); })
      .def_prop_ro("shape",
                   [](T t) { return nb::tuple(nb::cast(std::vector(t.shape.begin(), t.shape.end()))); })
      .def_prop_ro("device", [](T t) { return name_of(t.device); })
      .def_prop_ro("rank", [](T t) { return t.rank; })
      .def_prop_ro("nbytes", [](T t) { return t.bytes; })
      .def_prop_ro("row_stride", [](T t) { return t.row_stride; })
      .def_prop_ro("crc32", [](T t) { return t.crc32; })
      .def("as_unsigned", [](T t) { return HeldTensor(as_unsigned(t)); })
      .def("__dlpack__", export_tensor, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
           "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", [](T t) { return dlpack_device(t.device); })
      // Or numpy.asarray would silently give an array of one object.
      .def("__array__", [](T, const nb::args&,
                           const nb::kwargs&) { throw nb::type_error("use numpy.from_dlpack(tensor)"); })
      .def("__repr__", [](T t) {
        return fmt::format("<fstload.Tensor {} {} {} on {}>", quote(t.name), name_of(t.dtype),
                           format_shape(t.shape), name_of(t.device));
      });
}

void raise_in_python(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object types = nb::module_::import_("fstload._errors").attr("BY_EXIT_CODE");
    PyErr_SetString(nb::object(types[nb::int_(error.exit_code())]).ptr(), error.what());
  }
}

}  // namespace
}  // namespace fst::python

NB_MODULE(_core, module) {
  using namespace fst;
  using namespace fst::python;
  nb::set_leak_warnings(false);  // a program may well end with its model loaded
  nb::register_exception_translator(raise_in_python);

  module.attr("version") = version();
  nb::list repeatable;
  for (const OptionInfo& option : option_table()) {
    if (option.repeatable) repeatable.append(option.name);
  }
  module.attr("repeatable_options") = repeatable;

  bind_tensor(module);
  nb::class_<Report>(module, "Report")
      .def_ro("warnings", &Report::warnings)
      .def("json", [](const Report& report) { return to_json(report); })
      .def("text", [](const Report& report) { return to_text(report); });
  nb::class_<ClosableStream>(module, "Stream")
      .def("next", &ClosableStream::next)
      .def("report", &ClosableStream::report)
      .def("close", &ClosableStream::close);
  nb::class_<Plan>(module, "Plan")
      .def("rank_count", [](const Plan& plan) { return plan.report().ranks.size(); })
      .def("dry_run", [](const Plan& plan) { return to_python(plan.report(), plan.tensors()); })
      .def("load", load_plan, "progress"_a.none())
      .def("iterate", iterate_plan, "budget"_a);
  module.def("plan", make_plan, "paths"_a, "settings"_a);
}
