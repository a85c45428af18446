#include "cli/safetensors.h"

#include <fmt/ranges.h>

#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "cli/text.h"
#include "core/format.h"

namespace samebits::cli {
namespace {

static_assert(std::endian::native == std::endian::little, "the file's numbers are read in place");

constexpr std::uint64_t kLargestHeader = 100'000'000;  // the format's own limit
constexpr std::size_t kLengthBytes = 8;

// Keeps the three fields of each tensor as the header streams by. A tree of the whole header could
// take many times its 100 MB.
class HeaderReader final : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit HeaderReader(std::map<std::string, Safetensors::Entry>& entries) : entries_(entries) {}

  const std::string& problem() const { return problem_; }

  bool start_object(std::size_t) override {
    return (depth_ < kFields || is_ignored() || malformed()) && descend();
  }
  bool start_array(std::size_t) override {
    return ((depth_ == kFields && numbers() != nullptr) || is_ignored() || malformed()) &&
           descend();
  }
  bool end_object() override { return ascend(); }
  bool end_array() override { return ascend(); }

  bool key(std::string& text) override {
    if (depth_ == kFields) {
      field_ = text;
      if (numbers() != nullptr && !numbers()->empty()) return malformed();
    }
    if (depth_ != kNames) return true;
    name_ = text;
    field_.clear();
    entry_ = nullptr;
    if (name_ == "__metadata__") return true;
    const auto [at, is_new] = entries_.try_emplace(name_);
    entry_ = &at->second;
    return is_new || stop(formatted("its header has two tensors named {}", in_quotes(name_)));
  }

  bool string(std::string& text) override {
    if (depth_ != kFields || entry_ == nullptr || field_ != "dtype") return other();
    entry_->dtype = text;
    return true;
  }

  bool number_unsigned(std::uint64_t value) override {
    if (depth_ != kNumbers || numbers() == nullptr) return other();
    numbers()->push_back(value);
    return numbers()->size() <= kMostNumbers || malformed();
  }

  bool null() override { return other(); }
  bool boolean(bool) override { return other(); }
  bool number_integer(std::int64_t) override { return other(); }
  bool number_float(double, const std::string&) override { return other(); }
  bool binary(binary_t&) override { return other(); }

  bool parse_error(std::size_t at, const std::string&, const nlohmann::json::exception&) override {
    return stop(formatted("its header is not valid JSON, at byte {}", at));
  }

 private:
  static constexpr int kNames = 1;
  static constexpr int kFields = 2;
  static constexpr int kNumbers = 3;
  static constexpr int kDeepest = 16;
  static constexpr std::size_t kMostNumbers = 64;

  std::vector<std::uint64_t>* numbers() const {
    if (entry_ == nullptr) return nullptr;
    return field_ == "shape"          ? &entry_->shape
           : field_ == "data_offsets" ? &entry_->offsets
                                      : nullptr;
  }

  // Metadata, or a field that the format does not have today.
  bool is_ignored() const {
    if (depth_ < kNames) return false;
    return entry_ == nullptr || (depth_ >= kFields && field_ != "dtype" && numbers() == nullptr);
  }

  bool other() { return is_ignored() || malformed(); }
  bool descend() { return ++depth_ <= kDeepest || stop("its header is nested too deeply"); }
  bool ascend() { return --depth_ >= 0; }

  // Goes on reading, since being nested too deeply is the better thing to report.
  bool malformed() {
    if (!problem_.empty()) return true;
    problem_ = depth_ < kNames
                   ? "its header is not a JSON object"
                   : formatted("the header's entry for {} is malformed", in_quotes(name_));
    entry_ = nullptr;
    return true;
  }

  bool stop(std::string problem) {
    problem_ = std::move(problem);
    return false;
  }

  std::map<std::string, Safetensors::Entry>& entries_;
  Safetensors::Entry* entry_ = nullptr;
  std::string name_;
  std::string field_;
  int depth_ = 0;
  std::string problem_;
};

}  // namespace

void refuse_file(const std::string& path, const std::string& reason) {
  throw Error(formatted("cannot use {}: {}", in_quotes(path), reason));
}

void refuse_lfs_pointer(const std::string& path, std::string_view contents) {
  if (contents.substr(0, 64).find("version https://git-lfs") == std::string_view::npos) return;
  refuse_file(path, "it is a Git LFS pointer, not the weights; fetch them with `git lfs pull`");
}

Safetensors::Safetensors(std::string path) : path_(std::move(path)), file_(path_) {
  const std::string_view text = header();
  data_ = file_.bytes().substr(kLengthBytes + text.size());
  HeaderReader reader(entries_);
  nlohmann::json::sax_parse(text, &reader);
  if (!reader.problem().empty()) refuse(reader.problem());

  // A download that stopped early is refused even if the tensor wanted came before the cut.
  for (const auto& [name, entry] : entries_) {
    if (entry.dtype.empty() || entry.offsets.size() != 2) {
      refuse(formatted("the header's entry for {} is malformed", in_quotes(name)));
    }
    if (entry.offsets[0] > entry.offsets[1] || entry.offsets[1] > data_.size()) {
      refuse(formatted("the offsets of {}, {} to {}, are out of range for its {} bytes of data{}",
                       in_quotes(name), entry.offsets[0], entry.offsets[1], data_.size(),
                       entry.offsets[0] > entry.offsets[1] ? "" : "; it may be cut short"));
    }
  }
}

std::string_view Safetensors::header() const {
  const std::string_view bytes = file_.bytes();
  if (bytes.empty()) refuse("it is empty");
  refuse_lfs_pointer(path_, bytes);
  if (bytes.size() < kLengthBytes) refuse(formatted("it is cut short, at {} bytes", bytes.size()));
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  const std::string_view rest = bytes.substr(kLengthBytes);
  if (length > kLargestHeader) {
    if (!rest.empty() && !rest.starts_with('{')) refuse("it is not a safetensors file");
    refuse(formatted("its header is {} bytes, over the limit of 100 MB", length));
  }
  if (length > rest.size()) {
    refuse(formatted("it is cut short, at {} of its header's {} bytes", rest.size(), length));
  }
  return rest.substr(0, length);
}

ConstView Safetensors::tensor(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  static const std::map<std::string, DType> kDTypes = {{"BF16", DType::kBFloat16},
                                                       {"F16", DType::kFloat16},
                                                       {"F32", DType::kFloat32},
                                                       {"F8_E4M3", DType::kFloat8E4M3}};
  const auto dtype = kDTypes.find(entry.dtype);
  if (dtype == kDTypes.end()) {
    refuse(formatted("{} has dtype {}; expected BF16, F16 or F32", in_quotes(name),
                     in_quotes(entry.dtype)));
  }

  std::uint64_t bytes = size_of(dtype->second);
  bool fits = entry.shape.size() <= Dims::kCapacity;
  for (const std::uint64_t size : entry.shape) {
    fits = fits && size <= INT64_MAX && !__builtin_mul_overflow(bytes, size, &bytes);
  }
  if (!fits || bytes != entry.offsets[1] - entry.offsets[0]) {
    refuse(formatted("{} has shape [{}], which does not match its {} bytes", in_quotes(name),
                     fmt::join(entry.shape, ", "), entry.offsets[1] - entry.offsets[0]));
  }
  Dims shape;
  for (const std::uint64_t size : entry.shape) shape.push_back(static_cast<std::int64_t>(size));
  return {data_.data() + entry.offsets[0], dtype->second, Device::cpu(), shape};
}

void Safetensors::refuse(const std::string& reason) const { refuse_file(path_, reason); }

}  // namespace samebits::cli
