#include "api/state.hpp"

namespace fst {

Transfer::Transfer(const Checkpoint& checkpoint, const Options& options)
    : state_(make_process_bound<detail::TransferState>(checkpoint.state_->catalog, options,
                                                       checkpoint.state_->seconds)) {}

void Transfer::add(std::span<const Copy> copies, GpuStream stream) { state_->add(copies, stream); }

void Transfer::wait(const OnProgress& on_progress) { state_->wait(on_progress); }

Report Transfer::report() const { return state_->report(); }

}  // namespace fst
