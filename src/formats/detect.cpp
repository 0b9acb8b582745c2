// Tells a file's format from its first bytes.

#include <algorithm>
#include <cctype>

#include "bigtorch/detail/core/strings.h"
#include "formats/formats.h"

namespace bigtorch::detail {
namespace {

std::string head_of(const ByteSource& file) {
  return read_string(file, 0, std::min<std::int64_t>(file.size(), 512));
}

/// The start of a text file, without a byte order mark, white space or UTF-16's zeros.
std::string text_start(std::string head) {
  std::erase(head, '\0');
  return head.substr(std::min(head.find_first_not_of("\xEF\xBB\xBF\xFF\xFE \t\r\n"), head.size()));
}

/// Whether there is no control character in it but white space.
bool is_plain_text(std::string_view bytes) {
  return std::none_of(bytes.begin(), bytes.end(), [](unsigned char byte) {
    return byte == 0xFF || (byte < ' ' && std::isspace(byte) == 0);
  });
}

bool is_safetensors(const std::string& head) {
  // Any real length ends in four zero bytes, which no text has. An absurd one is refused as such.
  return head.size() > 8 && head[8] == '{' &&
         (head.compare(4, 4, std::string(4, '\0')) == 0 ||
          (!text_start(head).starts_with('{') && !is_plain_text(head.substr(0, 8))));
}

/// Looks for torch's magic number, as pickle protocols from 2 and below 2 write it.
bool is_torch_legacy(const std::string& head) {
  return head.find("\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") < 16 ||
         head.find("L119547037146038801333356L") < 16;
}

bool is_tar(const std::string& head) {
  return head.size() > 262 && head.compare(257, 5, "ustar") == 0;
}

[[noreturn]] void fail_for_unknown_format(const std::string& name, const std::string& head) {
  const std::string start = text_start(head);
  if (head.empty()) fail<CheckpointError>(name, " is empty. Download it again.");
  if (start.starts_with("version https://git-lfs"))
    fail<CheckpointError>(name, " is a Git LFS pointer, not the weights. Run 'git lfs pull'.");
  if (start.starts_with('<') && !start.starts_with("<?xml") && head.find('\0') == std::string::npos)
    fail<CheckpointError>(name, " is an HTML page, not the weights. Download the raw file.");
  if (head.starts_with("GGUF"))
    fail<CheckpointError>(name, " is a GGUF file, which cannot be one shard among others");
  if (head.size() <= 8)
    fail<CheckpointError>(name, " is truncated: it has only ", head.size(),
                          " bytes. Download it again.");
  if (head.find_first_not_of('\0') == std::string::npos)
    fail<CheckpointError>(name,
                          " begins with nothing but zeros, as a file does that was never written. "
                          "Download it again.");
  if (head.starts_with("\x1F\x8B"))
    fail<CheckpointError>(name, " is compressed with gzip",
                          name.ends_with(".nemo") ? ", as an older NeMo archive (.nemo) is" : "",
                          ". Unpack it first.");
  if (head[0] == '\x80' && head[1] >= 2 && head[1] <= 5)
    fail<CheckpointError>(name, " is a plain Python pickle, and not a file that torch.save wrote");
  if (start.starts_with("```"))
    fail<CheckpointError>(name,
                          " is text inside a Markdown code fence. Remove the lines with ```.");
  if (is_plain_text(head)) fail_for_text(name, start);
  fail<CheckpointError>(name, " is neither safetensors nor a file that torch saved");
}

}  // namespace

FileContents read_weights_file(const FilePtr& file, const CheckpointOptions& options) {
  const std::string head = head_of(*file);
  if (is_safetensors(head)) return read_safetensors(file);
  const auto with_tensors = [&](FileContents contents) {
    // A program may well have no weights.
    if (contents.tensors.empty() && contents.format != "torch.export")
      fail<CheckpointError>(file->name(), " holds no tensors");
    return contents;
  };
  if (head.starts_with("PK\3\4")) return with_tensors(read_torch_zip(file, options));
  if (is_torch_legacy(head)) return with_tensors(read_torch_legacy(file));
  if (is_tar(head)) return with_tensors(read_torch_tar(file));
  fail_for_unknown_format(file->name(), head);
}

void fail_for_text(const std::string& name, std::string_view text) {
  fail<CheckpointError>(name, " holds text, such as a server's error, in place of a checkpoint: ",
                        trim(text.substr(0, 200)));
}

bool is_safetensors_file(const ByteSource& file) { return is_safetensors(head_of(file)); }

bool is_gguf_file(const ByteSource& file) {
  const std::string head = head_of(file);
  return !is_safetensors(head) && head.starts_with("GGUF");
}

bool is_json_file(const ByteSource& file) {
  const std::string head = head_of(file);
  return !is_safetensors(head) && text_start(head).starts_with('{');
}

}  // namespace bigtorch::detail
