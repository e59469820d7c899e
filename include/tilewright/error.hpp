#pragma once

#include <stdexcept>

namespace tilewright {

/// The base of every error. An op that throws one has written nothing.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A shape, a layout or an option is wrong.
class ValueError : public Error {
 public:
  using Error::Error;
};

/// A dtype is wrong.
class TypeError : public Error {
 public:
  using Error::Error;
};

/// An index or an axis is out of range.
class IndexError : public Error {
 public:
  using Error::Error;
};

/// The call is valid, but this back end has no kernel for it.
class NotImplementedError : public Error {
 public:
  using Error::Error;
};

}  // namespace tilewright
