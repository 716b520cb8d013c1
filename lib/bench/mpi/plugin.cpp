// MPI's own error handler ends the job when a call fails, so no result is checked here.
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>

#include "bench/transport.hpp"

namespace fst::bench {
namespace {

/// MPI's own waits spin, which would take CPUs from the ranks that are still loading.
void wait_asleep(MPI_Request& request, const std::function<void()>& poll) {
  using Clock = std::chrono::steady_clock;
  constexpr Clock::duration longest_sleep = std::chrono::milliseconds(2);
  const auto start = Clock::now();
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    poll();
    std::this_thread::sleep_for(std::min((Clock::now() - start) / 32, longest_sleep));
  }
}

class MpiTransport final : public Transport {
 public:
  MpiTransport() {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
    lengths_.resize(size_);
    offsets_.resize(size_);
  }

  [[nodiscard]] unsigned rank() const override { return rank_; }
  [[nodiscard]] unsigned size() const override { return size_; }

  std::vector<std::string> gather(std::string message, const std::function<void()>& poll) override {
    sent_ = std::move(message);
    length_ = static_cast<int>(sent_.size());
    MPI_Iallgather(&length_, 1, MPI_INT, lengths_.data(), 1, MPI_INT, MPI_COMM_WORLD, &request_);
    wait_asleep(request_, poll);
    std::exclusive_scan(lengths_.begin(), lengths_.end(), offsets_.begin(), 0);
    received_.resize(offsets_.back() + lengths_.back());
    MPI_Iallgatherv(sent_.data(), length_, MPI_BYTE, received_.data(), lengths_.data(), offsets_.data(),
                    MPI_BYTE, MPI_COMM_WORLD, &request_);
    wait_asleep(request_, poll);
    std::vector<std::string> messages(size_);
    for (int i = 0; i < size_; ++i) messages[i] = received_.substr(offsets_[i], lengths_[i]);
    return messages;
  }

  void finish() override { MPI_Finalize(); }
  void abort(int exit_code) override { MPI_Abort(MPI_COMM_WORLD, exit_code); }

 private:
  int rank_ = 0;
  int size_ = 1;
  // Members, because MPI still uses them after `poll` has thrown.
  MPI_Request request_ = MPI_REQUEST_NULL;
  int length_ = 0;
  std::vector<int> lengths_;
  std::vector<int> offsets_;
  std::string sent_;
  std::string received_;
};

}  // namespace
}  // namespace fst::bench

fst::bench::Transport* fst_transport(int abi_version) {
  if (abi_version != fst::bench::transport_abi_version) return nullptr;
  static fst::bench::MpiTransport transport;
  return &transport;
}
