// Tells a file's format from its first bytes.

#include "formats/formats.h"
#include "formats/partial.h"

namespace bigtorch::detail {
namespace {

std::string head_of(const ByteSource& file) {
  return read_string(file, 0, std::min<std::int64_t>(file.size(), 256));
}

/// The start of a text file, without a byte order mark, white space or UTF-16's zeros.
std::string text_start(std::string head) {
  std::erase(head, '\0');
  return head.substr(std::min(head.find_first_not_of("\xEF\xBB\xBF\xFF\xFE \t\r\n"), head.size()));
}

bool is_safetensors(const std::string& head) {
  // Any real length ends in four zero bytes, which no text has. An absurd one is refused as such.
  return head.size() > 8 && head[8] == '{' &&
         (head.compare(4, 4, std::string(4, '\0')) == 0 || !text_start(head).starts_with('{'));
}

/// Looks for torch's magic number, as pickle protocols from 2 and below 2 write it.
bool is_torch_legacy(const std::string& head) {
  return head.find("\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") < 16 ||
         head.find("L119547037146038801333356L") < 16;
}

[[noreturn]] void fail_for_unknown_format(const std::string& name, const std::string& head) {
  const std::string start = text_start(head);
  if (head.empty()) fail<CheckpointError>(name, " is empty. Download it again.");
  if (start.starts_with("version https://git-lfs"))
    fail<CheckpointError>(name, " is a Git LFS pointer, not the weights. Run 'git lfs pull'.");
  if (start.starts_with('<') && head.find('\0') == std::string::npos)
    fail<CheckpointError>(name, " is an HTML page, not the weights. Download the raw file.");
  if (head.starts_with("GGUF"))
    fail<CheckpointError>(name, " is a GGUF file, which cannot be one shard among others");
  if (head.size() <= 8)
    fail<CheckpointError>(name, " is truncated: it has only ", head.size(),
                          " bytes. Download it again.");
  fail<CheckpointError>(name, " is neither safetensors nor a file that torch saved");
}

}  // namespace

FileContents read_weights_file(const FilePtr& file, const CheckpointOptions& options) {
  // With a single item in it, such a file looks like an ordinary one of torch.save.
  if (file->name().ends_with(".distcp")) fail_for_distributed(file->name());
  const std::string head = head_of(*file);
  // One line for each format.
  if (is_safetensors(head)) return read_safetensors(file);
  if (head.starts_with("PK\3\4")) return read_torch_zip(file, options);
  if (is_torch_legacy(head)) return read_torch_legacy(file);
  fail_for_unknown_format(file->name(), head);
}

bool is_gguf_file(const ByteSource& file) {
  const std::string head = head_of(file);
  return !is_safetensors(head) && head.starts_with("GGUF");
}

bool is_json_file(const ByteSource& file) {
  const std::string head = head_of(file);
  return !is_safetensors(head) && text_start(head).starts_with('{');
}

}  // namespace bigtorch::detail
