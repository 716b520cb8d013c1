#include "io/mount.hpp"

#include <fmt/core.h>
#include <linux/magic.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>

#include "sys/text.hpp"

namespace fst {
namespace {

constexpr std::uint32_t fuse_magic = 0x65735546;

struct NetworkType {
  std::uint32_t magic;
  std::string_view name;
};

/// As numbers, since linux/magic.h lacks those that are not part of Linux, and older ones lack more.
constexpr std::array<NetworkType, 9> network_types = {{{0x6969, "nfs"},
                                                       {0xff534d42, "cifs"},
                                                       {0xfe534d42, "smb2"},
                                                       {0x00c36400, "ceph"},
                                                       {0x01021997, "9p"},
                                                       {0x0bd00bd0, "lustre"},
                                                       {0x47504653, "gpfs"},
                                                       {0x19830326, "beegfs"},
                                                       {0x18031977, "wekafs"}}};

/// These pass each read on to a disk or a file server. Any other is taken for streaming, since mounts of
/// buckets often call themselves just "fuse", and the wrong guess then costs only the speed beyond cat's.
constexpr std::array<std::string_view, 8> random_access_fuse_types = {
    "fuseblk",   "virtiofs",   "fuse.ceph-fuse", "fuse.glusterfs",
    "fuse.daos", "fuse.hf3fs", "fuse.mergerfs",  "fuse.fuse-overlayfs"};

}  // namespace

Mount find_fuse_mount(std::string_view mountinfo, std::uint64_t device) {
  const std::string number = fmt::format("{}:{}", major(device), minor(device));
  for (const std::string_view line : split(mountinfo, '\n')) {
    // proc(5): the device is the third field, and the type follows a lone hyphen. Blanks in paths are
    // escaped.
    const auto fields = split(line, ' ');
    const auto hyphen = std::ranges::find(fields, "-");
    if (fields.size() < 3 || fields[2] != number || fields.end() - hyphen < 2) continue;
    const bool streams = std::ranges::count(random_access_fuse_types, hyphen[1]) == 0;
    return {streams ? Mount::Kind::streaming : Mount::Kind::network, printable(hyphen[1])};
  }
  return {Mount::Kind::streaming, "fuse"};
}

Mount mount_of(const File& file) {
  struct statfs system{};
  if (fstatfs(file.descriptor(), &system) != 0) return {};
  const auto magic = static_cast<std::uint32_t>(system.f_type);
  if (magic == TMPFS_MAGIC || magic == RAMFS_MAGIC) return {Mount::Kind::memory};
  if (magic == fuse_magic) {
    std::ostringstream mountinfo;
    mountinfo << std::ifstream("/proc/self/mountinfo").rdbuf();
    return find_fuse_mount(mountinfo.str(), file.identity().device);
  }
  const auto* known = std::ranges::find(network_types, magic, &NetworkType::magic);
  return known == network_types.end() ? Mount{} : Mount{Mount::Kind::network, std::string(known->name)};
}

}  // namespace fst
