// This process's place in a job, from the variables that torchrun, mpirun, mpiexec or srun set.
#pragma once

#include <optional>
#include <string>

namespace fst {

struct Launcher {
  std::string name;
  unsigned rank = 0;
  unsigned world_size = 1;
  // Among the job's processes on this machine. Where the launcher doesn't say, all are taken to be here.
  unsigned local_rank = 0;
  unsigned local_size = 1;
};

std::optional<Launcher> find_launcher();

}  // namespace fst
