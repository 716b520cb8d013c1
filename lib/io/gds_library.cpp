#include "io/gds_library.hpp"

#include <cerrno>
#include <map>
#include <mutex>

#include "io/cufile_settings.hpp"
#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

/// Gives what `load` does, and puts any failure into a whole message.
template <class Load>
auto or_unavailable(const GdsVendor& vendor, Load load) {
  try {
    return load();
  } catch (const Error& error) {
    fail(Failure::unavailable, "{} is not available: {}. --io auto loads without it.", vendor.name(),
         error.what());
  }
}

class LoadedGds final : public GdsLibrary {
 public:
  explicit LoadedGds(const GdsVendor& vendor)
      : vendor_(vendor), library_(or_unavailable(vendor, [&] { return vendor.load(); })) {
    check(find(gds::driver_open)(), "cannot start");
    mode_ = vendor.mode(library_);
  }

  [[nodiscard]] const GdsMode& mode() const override { return mode_; }

  std::shared_ptr<void> register_buffer(std::span<std::byte> buffer) override {
    // If this fails, reads still work, through the library's own buffers.
    if (register_buffer_(buffer.data(), buffer.size(), 0).err != 0) return nullptr;
    return {static_cast<void*>(buffer.data()), deregister_buffer_};
  }

  std::shared_ptr<void> register_file(const std::shared_ptr<OpenFile>& file, int descriptor) override {
    // A descriptor may be registered only once, so its users are counted.
    const std::lock_guard lock(mutex_);
    Registration& registration = files_[descriptor];
    if (registration.users == 0) {
      gds::FileDescription description{.type = gds::linux_descriptor, .handle = {.fd = descriptor}};
      check(register_file_(&registration.handle, &description),
            "cannot register " + printable(file->file().path()));
    }
    ++registration.users;
    return {registration.handle, [this, file, &registration](void* handle) {
              const std::lock_guard inner_lock(mutex_);
              if (--registration.users == 0) deregister_file_(handle);
            }};
  }

  std::uint64_t read(void* handle, const std::string& path, Range range, std::byte* buffer,
                     std::uint64_t buffer_offset) override {
    errno = 0;  // -1 can also be minus hipErrorInvalidValue, which sets none
    const ssize_t got = read_(handle, buffer, range.size(), static_cast<off_t>(range.begin),
                              static_cast<off_t>(buffer_offset));
    if (got >= 0) return got;
    if (const int error = errno; got == -1 && error != 0) fail_read(path, range.begin, error);
    fail_with(vendor_.status_of_read(got),
              fmt::format("cannot read {} at byte {}", printable(path), range.begin), Failure::system);
  }

 private:
  struct Registration {
    void* handle = nullptr;
    unsigned users = 0;
  };

  template <class Function>
  Function* find(gds::Symbol<Function> symbol) const {
    return or_unavailable(vendor_, [&] { return vendor_.find(library_, symbol); });
  }

  [[noreturn]] void fail_with(gds::Status status, const std::string& what, Failure failure) const {
    fail(failure, "{} {} (error {}): {}. --io auto loads without it.", vendor_.name(), what, status.err,
         vendor_.explain(status));
  }

  void check(gds::Status status, const std::string& what) const {
    if (status.err != 0) fail_with(status, what, Failure::unavailable);
  }

  const GdsVendor& vendor_;
  SharedLibrary library_;
  decltype(gds::handle_register)::Pointer register_file_ = find(gds::handle_register);
  decltype(gds::handle_deregister)::Pointer deregister_file_ = find(gds::handle_deregister);
  decltype(gds::buffer_register)::Pointer register_buffer_ = find(gds::buffer_register);
  decltype(gds::buffer_deregister)::Pointer deregister_buffer_ = find(gds::buffer_deregister);
  decltype(gds::read)::Pointer read_ = find(gds::read);
  GdsMode mode_;
  std::mutex mutex_;
  std::map<int, Registration> files_;
};

const GdsVendor& gds_vendor_of(DeviceKind kind) {
  if (kind == DeviceKind::cuda) return cufile_vendor();
  if (kind == DeviceKind::rocm) return hipfile_vendor();
  fail(Failure::unavailable,
       "GPUDirect Storage reads into GPUs, and the device is {}. Use --device cuda or rocm, or --io auto.",
       name_of(kind));
}

}  // namespace

void require_gds(DeviceKind kind) {
  const GdsVendor& vendor = gds_vendor_of(kind);
  or_unavailable(vendor, [&] { vendor.require(); });
}

GdsLibrary& open_gds(DeviceKind kind) {
  static std::mutex mutex;
  static auto& opened = *new std::map<DeviceKind, LoadedGds>;  // never closed, like the libraries
  const std::lock_guard lock(mutex);
  return opened.try_emplace(kind, gds_vendor_of(kind)).first->second;
}

bool auto_may_choose_gds() { return why_cufile_is_not_worth_starting().empty(); }

}  // namespace fst
