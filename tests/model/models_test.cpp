// Spin explores every interleaving of the models. TENSORD_TEST_MODEL_MESSAGES=3 and TENSORD_TEST_MODEL_EXITS=2 go
// deeper, for minutes and gigabytes.

#include <gtest/gtest.h>

#include "support/expect.hpp"
#include "support/process.hpp"
#include "support/temp_dir.hpp"

namespace tensord::test {
namespace {

class Model : public testing::Test {
 protected:
  void SetUp() override {
    if (run({"/bin/sh", "-c", "command -v spin"}).status != 0) GTEST_SKIP() << "Spin is not installed";
  }

  // Returns the complaints of Spin and the compiler.
  std::string build_verifier(std::string_view model, std::string_view options) {
    options_ = options;
    return shell(cat("spin -a '" MODELS "/", model, "' && '" C_COMPILER "' -w -O1 -DSAFETY -DNOREDUCE pan.c -o pan"));
  }

  [[nodiscard]] testing::AssertionResult holds(std::string_view settings) const {
    const std::string report = verify(settings, 0);
    if (contains(report, "not completed") || contains(report, "too small"))
      return testing::AssertionFailure() << report;
    return contains(report, "errors: 0");
  }
  [[nodiscard]] testing::AssertionResult catches(int fault, std::string_view settings) const {
    return contains(verify(settings, fault), "pan:1: assertion violated") << " (fault " << fault << ")";
  }

 private:
  [[nodiscard]] std::string verify(std::string_view settings, int fault) const {
    return shell(cat(settings, " FAULT=", fault, " ./pan -n -w24 ", options_));
  }
  [[nodiscard]] std::string shell(const std::string& command) const {
    const Outcome outcome = run({"/bin/sh", "-c", cat("cd ", folder_.path(), " && ", command)});
    return outcome.out + outcome.err;
  }

  TempDir folder_;
  std::string options_;
};

TEST_F(Model, OfALinkHoldsWithDeathAtEveryStepAndFailsWithoutAnyOneSafeguard) {
  ASSERT_EQ(build_verifier("link.pml", ""), "");
  const auto terms = [](int latest, int depth) {
    return cat("SENT=${TENSORD_TEST_MODEL_MESSAGES:-2} LATEST=", latest, " DEPTH=", depth);
  };
  for (const int latest : {0, 1}) {
    for (const int depth : {1, 2}) EXPECT_TRUE(holds(terms(latest, depth)));
  }
  for (int fault = 1; fault <= 5; ++fault) EXPECT_TRUE(catches(fault, terms(fault == 3 ? 1 : 0, 1)));
}

TEST_F(Model, OfForwardingHoldsWithAnExitAtEveryStepAndFailsWithoutAnyOneSafeguard) {
  // Its clients may wait for ever, which is no fault here.
  ASSERT_EQ(build_verifier("forwarding.pml", "-E"), "");
  EXPECT_TRUE(holds("SENT=1 EXITS=$((${TENSORD_TEST_MODEL_EXITS:-1} + 1))"));
  EXPECT_TRUE(holds("SENT=2 EXITS=${TENSORD_TEST_MODEL_EXITS:-1}"));
  for (int fault = 1; fault <= 8; ++fault)
    EXPECT_TRUE(catches(fault, fault <= 6 ? "SENT=1 EXITS=1" : "SENT=2 EXITS=1"));
}

TEST_F(Model, OfAGroupHoldsWithDeathsAtEveryStepAndFailsWithoutAnyOneSafeguard) {
  ASSERT_EQ(build_verifier("group.pml", ""), "");
  for (const int requests : {0, 1, 2, 3}) {
    for (const int retries : {0, 1})
      EXPECT_TRUE(holds(cat("SENT=2 DEATHS=3 REQUESTS=", requests, " RETRIES=", retries)));
  }
  EXPECT_TRUE(holds("SENT=3 DEATHS=1 REQUESTS=5 RETRIES=1"));
  for (int fault = 1; fault <= 6; ++fault) EXPECT_TRUE(catches(fault, "SENT=2 DEATHS=2 REQUESTS=2 RETRIES=1"));
}

}  // namespace
}  // namespace tensord::test
