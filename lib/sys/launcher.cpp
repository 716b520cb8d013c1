#include "sys/launcher.hpp"

#include <algorithm>
#include <cstdint>

#include "sys/numbers.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

using Setting = std::optional<std::uint64_t>;

Setting number_in(const char* variable) { return parse_unsigned(trim(environment(variable).value_or(""))); }

Setting either(Setting first, Setting second) { return first ? first : second; }

std::optional<Launcher> place_in_job(const char* name, Setting rank, Setting size, Setting local_rank,
                                     Setting local_size) {
  if (!rank || !size || *rank >= *size || *size > UINT32_MAX) return std::nullopt;
  const std::uint64_t here = std::min(local_rank.value_or(*rank), *size - 1);
  return Launcher{name, static_cast<unsigned>(*rank), static_cast<unsigned>(*size),
                  static_cast<unsigned>(here),
                  static_cast<unsigned>(std::clamp(local_size.value_or(*size), here + 1, *size))};
}

std::optional<Launcher> place_in_slurm_step() {
  // A batch script has SLURM_PROCID too, but no step, or one of the batch and interactive pseudo-steps.
  constexpr std::uint64_t first_special_step = 0xfffffff0;
  if (either(number_in("SLURM_STEP_ID"), number_in("SLURM_STEPID")).value_or(UINT64_MAX) >=
      first_special_step)
    return std::nullopt;
  // SLURM_NTASKS may be the whole allocation's.
  const Setting size = either(number_in("SLURM_STEP_NUM_TASKS"), number_in("SLURM_NTASKS"));
  const std::uint64_t nodes = std::max<std::uint64_t>(number_in("SLURM_STEP_NUM_NODES").value_or(1), 1);
  return place_in_job("srun", number_in("SLURM_PROCID"), size, number_in("SLURM_LOCALID"),
                      divide_up(size.value_or(0), nodes));
}

}  // namespace

/// Innermost first: each of the others may be started by srun, and its processes then all inherit the same
/// place in Slurm's step.
std::optional<Launcher> find_launcher() {
  if (auto place = place_in_job("torchrun", number_in("RANK"), number_in("WORLD_SIZE"),
                                number_in("LOCAL_RANK"), number_in("LOCAL_WORLD_SIZE")))
    return place;
  if (auto place =
          place_in_job("mpirun", number_in("OMPI_COMM_WORLD_RANK"), number_in("OMPI_COMM_WORLD_SIZE"),
                       number_in("OMPI_COMM_WORLD_LOCAL_RANK"), number_in("OMPI_COMM_WORLD_LOCAL_SIZE")))
    return place;
  const Setting local_rank = number_in("MPI_LOCALRANKID");
  auto mpich = place_in_job("mpiexec", number_in("PMI_RANK"), number_in("PMI_SIZE"), local_rank,
                            number_in("MPI_LOCALNRANKS"));
  auto slurm = place_in_slurm_step();
  // srun --mpi=pmi2 sets PMI_RANK too, but the local rank only in its own variable.
  const bool is_slurms = !mpich || (!local_rank && slurm && slurm->rank == mpich->rank &&
                                    slurm->world_size == mpich->world_size);
  return is_slurms ? slurm : mpich;
}

}  // namespace fst
