// Three models of 12 MB behind request threads, in one budget of 20 MB.

#include <bigtorch/bigtorch.h>
#include <torch/torch.h>

#include <thread>

int main() {
  const auto make = [] {
    torch::nn::Sequential model;
    for (int i = 0; i < 12; ++i) model->push_back(torch::nn::Linear(500, 500));
    return model;
  };
  const bigtorch::MemoryPool pool(bigtorch::MaxMemory{{"cpu", "20MB"}});
  std::vector<torch::nn::Sequential> models;
  for (const char* weights : {"speech_weights", "chat_weights", "search_weights"}) {
    bigtorch::save_model(make(), weights);
    models.push_back(bigtorch::init_empty_weights(make));
    bigtorch::load_checkpoint_and_dispatch(models.back(), weights, {.pool = pool});
  }

  // Most requests are for the chat model, so its weights come to stay.
  const auto serve = [&] {
    for (int request = 0; request < 40; ++request)
      models[request % 10 == 0 ? 0 : request % 10 == 5 ? 2 : 1]->forward(torch::randn({1, 500}));
  };
  std::array threads{std::thread(serve), std::thread(serve), std::thread(serve)};
  for (std::thread& thread : threads) thread.join();
  std::cout << pool.summary();

  pool.set_max_memory({{"cpu", "5MB"}});  // The models keep working in less.
  serve();
  return 0;
}
