#pragma once

#include <gtest/gtest.h>

#include <string>

// Whether `call` throws ErrorType with `text` in its message.
template <class ErrorType, class Call>
testing::AssertionResult throws(const std::string& text, Call call) {
  try {
    call();
  } catch (const ErrorType& error) {
    if (std::string(error.what()).find(text) != std::string::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message was: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}
