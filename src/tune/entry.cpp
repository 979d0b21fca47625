#include "tune/entry.h"

#include <cinttypes>
#include <nlohmann/json.hpp>

#include "opsmith/config.h"
#include "opsmith/error.h"
#include "tune/likeness.h"

namespace opsmith::tune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Entry::Place, kernel, config, nanoseconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Entry, problem, device, selector, libraries, kernels, ranking, time)

namespace {

using Json = nlohmann::json;

std::string compact(const Json& fields) { return fields.dump(-1, ' ', true, Json::error_handler_t::replace); }

Json fields_of(const Entry& entry) {
  Json fields = entry;
  fields["format"] = kStoreFormat;
  if (!entry.likeness.empty()) fields["likeness"] = entry.likeness;
  return fields;
}

}  // namespace

std::string digest(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016" PRIx64, hash);
  return digits;
}

std::string to_line(const Entry& entry) {
  Json fields = fields_of(entry);
  fields["checksum"] = digest(compact(fields));
  return compact(fields) + "\n";
}

Entry parse_entry(std::string_view line) {
  const Json fields = Json::parse(line, nullptr, false);
  expect<Error>(fields.is_object(), "it is not a JSON object");
  try {
    const int format = fields.at("format");
    expect<Error>(format == kStoreFormat, "it has format ", format, ", and this Opsmith reads ",
                  kStoreFormat);
    Entry entry = fields;
    entry.likeness = fields.value("likeness", "");
    expect<Error>(fields.at("checksum") == digest(compact(fields_of(entry))), "its checksum is wrong");
    expect<Error>(entry.likeness.empty() || is_likeness(entry.likeness), "its likeness is malformed");
    for (const Entry::Place& place : entry.ranking) Config::parse(place.config.c_str());
    return entry;
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw Error(std::string(message.substr(message.find("] ") + 2)));
  }
}

}  // namespace opsmith::tune
