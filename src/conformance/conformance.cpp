#include "conformance/conformance.hpp"

#include "conformance/harness.hpp"
#include "tilewright/system.hpp"

namespace tilewright::conformance {

void check_attention(Harness& harness);
void check_serving(Harness& harness);
void check_backward(Harness& harness);
void check_elementwise(Harness& harness);
void check_copy(Harness& harness);
void check_indexing(Harness& harness);
void check_matmul(Harness& harness);

namespace {

struct Family {
  std::string_view name;
  void (*check)(Harness&);
};

constexpr std::array kFamilies{
    Family{"attention", check_attention}, Family{"serving", check_serving},
    Family{"backward", check_backward},   Family{"elementwise", check_elementwise},
    Family{"copy", check_copy},           Family{"indexing", check_indexing},
    Family{"matmul", check_matmul}};

}  // namespace

std::vector<std::string> families() {
  std::vector<std::string> names(kFamilies.size());
  std::ranges::transform(kFamilies, names.begin(), &Family::name);
  return names;
}

Report run(const std::string& family, const Settings& settings) {
  const auto* found = std::ranges::find(kFamilies, family, &Family::name);
  if (found == kFamilies.end()) fail<ValueError>("check", "there is no family '", family, "'");
  Harness harness(settings);
  found->check(harness);
  return harness.finish();
}

}  // namespace tilewright::conformance
