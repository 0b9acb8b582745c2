// Each test starts its own ranks. Those run this program again, for one of the disabled tests.

#include <bigtorch/ranks/mpi.h>

#include <csignal>

#include "programs/command.h"
#include "ranks/random_models.h"

namespace bigtorch {

class Mpi : public testing::Test {
 protected:
  /// Open MPI needs leave to run as root, and to start more ranks than there are cores.
  static Command start(int ranks, const Names& command) {
    const std::string launcher = c10::str(
        "OMP_NUM_THREADS=1 OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 "
        "OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe "
        "timeout 300 '" BIGTORCH_MPIEXEC "' -n ",
        ranks);
    return Command(command, launcher);
  }

  static Command start_test(int ranks, const std::string& test) {
    return start(
        ranks, {fs::relative("/proc/self/exe", BIGTORCH_BIN_DIR), "--gtest_also_run_disabled_tests",
                "--gtest_filter=DISABLED_MpiRank." + test});
  }
};

class DISABLED_MpiRank : public testing::Test {
 protected:
  void SetUp() override { MPI_Init(nullptr, nullptr); }
  void TearDown() override { MPI_Finalize(); }
};

TEST_F(DISABLED_MpiRank, RandomModels) {
  const Ranks ranks = mpi_ranks(MPI_COMM_WORLD);
  for (int seed = 8 * ranks.size(); seed < 8 * ranks.size() + 8; ++seed)
    expect_outputs_of_one_process(saved_random_model(seed), seed, mpi_ranks(MPI_COMM_WORLD));
  const SavedMlp saved(64, 2);
  nn::Sequential model = OnRank(saved, ranks, {}).model;
  EXPECT_ERROR(model->forward(torch::ones({1 + 5000 * ranks.rank(), 64})), "the ranks disagree");
  if (ranks.rank() == 1) return;
  EXPECT_ERROR(model->forward(saved.input), "rank 1 has ended");
  // In one write, so that no other rank's output comes between the words.
  std::cout << c10::str("rank ", ranks.rank(), " of ", ranks.size(), " is done\n") << std::flush;
}

TEST_F(Mpi, RandomModelsGiveTheOutputsOfOneProcessAndNoRankWaitsForOneThatEnded) {
  for (const int ranks : {2, 3, 4}) {
    const Command job = start_test(ranks, "RandomModels");
    EXPECT_TRUE(job.shows(c10::str("rank 0 of ", ranks, " is done"))) << job.out << job.err;
  }
}

TEST_F(DISABLED_MpiRank, Dies) {
  const Ranks ranks = mpi_ranks(MPI_COMM_WORLD);
  if (ranks.rank() == 1) std::raise(SIGKILL);
  (void)ranks.all_gather(0);
}

TEST_F(DISABLED_MpiRank, Stalls) {
  (void)mpi_ranks(MPI_COMM_WORLD);
  const Ranks ranks = mpi_ranks(MPI_COMM_WORLD, {.timeout = std::chrono::milliseconds(100)});
  if (ranks.rank() == 1) std::this_thread::sleep_for(std::chrono::hours(1));
  (void)ranks.all_gather(0);
}

TEST_F(Mpi, ARankThatDiesOrStallsEndsTheJobWithAMessage) {
  constexpr int kTimedOut = 124;
  for (const auto& [test, message] : {std::pair("Dies", "signal 9"), {"Stalls", "not answered"}}) {
    const Command job = start_test(2, test);
    EXPECT_TRUE(job.status != 0 && job.status != kTimedOut) << job.status;
    EXPECT_NE((job.out + job.err).find(message), std::string::npos) << job.out << job.err;
  }
}

TEST_F(Mpi, GenerateSamplesOneTextAndPrintsItOnce) {
  Names command{"bigtorch-generate",
                fixture("generate/llama3.gguf"),
                "--token-ids",
                "1,2,3,1,2",
                "--temperature",
                "1",
                "--draft",
                "lookup",
                "--json",
                "--mpi"};
  const Command job = start(2, command);
  ASSERT_EQ(job.status, 0) << job.err;
  EXPECT_EQ(job.json()["ranks"].size(), 2);
  command.back() = "--seed=" + job.json()["seed"].dump();
  EXPECT_EQ(job.json()["token_ids"], Command(command).json()["token_ids"]);
}

TEST_F(Mpi, SmolLm2GivesTransformersTokens) {
  const fs::path folder = fs::path(BIGTORCH_SOURCE_DIR) / ".deps/smollm2";
  if (!fs::exists(folder / "model.safetensors")) GTEST_SKIP() << ".ci/run downloads SmolLM2";
  const auto answers = nlohmann::json::parse(
      read_bytes(fixture("hub_answers.json")))["HuggingFaceTB/SmolLM2-135M-Instruct"];
  const std::string prompt = answers["texts"][0][1].dump();
  for (const int ranks : {2, 3, 4}) {
    const Command job = start(ranks, {"bigtorch-generate", folder, "--mpi", "--json", "--dtype",
                                      "fp32", "--token-ids", prompt.substr(1, prompt.size() - 2)});
    ASSERT_EQ(job.status, 0) << job.err;
    EXPECT_EQ(job.json()["token_ids"], answers["greedy"]) << ranks;
  }
}

}  // namespace bigtorch
