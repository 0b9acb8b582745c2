// Finds a model in the local Hugging Face cache, as huggingface_hub does without the network.

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "bigtorch/detail/core/strings.h"
#include "bigtorch/util/text_file.h"
#include "formats/folders/folder.h"

namespace bigtorch {
namespace detail {
namespace {

/// Empty if it is not set.
std::string environment_value(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

/// As Python's os.path.expanduser, for "~" and "~user".
std::string with_home_expanded(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const std::size_t end = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, end - 1);
  if (const std::string home = environment_value("HOME"); user.empty() && !home.empty())
    return home + path.substr(end);
  passwd record{};
  passwd* found = nullptr;
  std::array<char, 16384> strings{};
  user.empty() ? ::getpwuid_r(::getuid(), &record, strings.data(), strings.size(), &found)
               : ::getpwnam_r(user.c_str(), &record, strings.data(), strings.size(), &found);
  return found != nullptr ? record.pw_dir + path.substr(end) : path;
}

/// As Python's os.path.expandvars, for $NAME and ${NAME}. One that is not set stays as it is.
std::string with_variables_expanded(std::string path) {
  const auto is_in_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  for (std::size_t at = path.find('$'); at != std::string::npos; at = path.find('$', at)) {
    const bool braced = path[at + 1] == '{';
    const std::size_t first = at + (braced ? 2 : 1);
    std::size_t end = first;
    while (is_in_name(path[end])) ++end;
    const char* value = std::getenv(path.substr(first, end - first).c_str());
    if (value == nullptr || (braced && path[end] != '}')) {
      ++at;
    } else {
      path.replace(at, end + (braced ? 1 : 0) - at, value);
      at += std::string_view(value).size();
    }
  }
  return path;
}

std::filesystem::path hub_cache() {
  const auto expanded = [](const std::string& path) {
    return std::filesystem::path(with_variables_expanded(with_home_expanded(path)));
  };
  for (const auto& [variable, rest] : {std::pair{"HF_HUB_CACHE", ""},
                                       {"HUGGINGFACE_HUB_CACHE", ""},
                                       {"HF_HOME", "hub"},
                                       {"XDG_CACHE_HOME", "huggingface/hub"}}) {
    if (const std::string value = environment_value(variable); !value.empty())
      return expanded(value) / rest;
  }
  return expanded("~/.cache/huggingface/hub");
}

bool is_cached_repository(const std::filesystem::path& folder) {
  const std::string name = (folder / "").parent_path().filename();
  return is_folder(folder / "snapshots") &&
         (name.starts_with("models--") || is_there(folder / "refs/main"));
}

/// The files of a branch, a tag or a commit.
std::filesystem::path snapshot_folder(const std::filesystem::path& repository,
                                      const std::string& asked) {
  const std::string revision = asked.empty() ? "main" : confined(asked, "the option 'revision'");
  const std::filesystem::path reference = repository / "refs" / revision;
  const std::string commit = is_there(reference) && !is_folder(reference)
                                 ? std::string(trim(read_text_file(reference)))
                                 : revision;
  const bool is_hash =
      !commit.empty() && commit.find_first_not_of("0123456789abcdef") == std::string::npos;
  if (is_hash && is_folder(repository / "snapshots" / commit))
    return repository / "snapshots" / commit;
  std::vector<std::string> others = names_in(repository / "snapshots");
  if (is_folder(repository / "refs")) {
    for (const std::string& name : names_in(repository / "refs")) {
      if (name != revision && !is_folder(repository / "refs" / name)) others.push_back(name);
    }
  }
  fail<CheckpointError>(
      repository.string(), " has no snapshot of the revision '", revision, "'. Download it",
      others.empty() ? "" : ", or give the option 'revision' one of: ", join(others));
}

/// `id` is "name" or "owner/name". A path within the model may follow the second form.
std::filesystem::path find_in_hub_cache(const std::filesystem::path& id,
                                        const std::string& revision) {
  if (id.empty() || id.is_absolute() || id.string().starts_with('.'))
    fail<CheckpointError>(id.string(), " does not exist");
  std::filesystem::path model;
  std::filesystem::path within;
  std::string name = "models";
  for (const auto& part : id) {
    if (part.empty()) continue;
    const bool is_of_model = !model.has_parent_path();
    (is_of_model ? model : within) /= part;
    if (is_of_model) name += "--" + part.string();
  }
  if (!is_cached_repository(hub_cache() / name)) {
    if (!within.empty()) fail<CheckpointError>(id.string(), " does not exist");
    fail<CheckpointError>(id.string(), " does not exist, and is not in the Hugging Face cache at ",
                          hub_cache().string(), ". If it is a model id, run: hf download ",
                          model.string(), revision.empty() ? "" : " --revision ", revision);
  }
  const std::filesystem::path snapshot = snapshot_folder(hub_cache() / name, revision);
  return within.empty() ? snapshot : snapshot / confined(within, id);
}

}  // namespace
}  // namespace detail

std::filesystem::path resolve_model_path(const std::filesystem::path& path,
                                         const CheckpointOptions& options) {
  std::filesystem::path found = path;
  if (!detail::is_there(path)) {
    found = detail::find_in_hub_cache(path, options.revision);
  } else if (detail::is_cached_repository(path)) {
    found = detail::snapshot_folder(path, options.revision);
  } else if (!options.revision.empty() && options.revision != "main") {
    detail::fail<CheckpointError>(
        path.string(), " is not a model in the Hugging Face cache, so it has no revision '",
        options.revision, "'");
  }
  if (options.subfolder.empty()) return found;
  std::filesystem::path subfolder =
      found / detail::confined(options.subfolder, "the option 'subfolder'");
  if (!detail::is_folder(subfolder))
    detail::fail<CheckpointError>(found.string(), " has no subfolder '", options.subfolder, "'");
  return subfolder;
}

}  // namespace bigtorch
