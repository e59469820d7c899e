// A clean exit while other threads are in calls. Python ends a daemon thread that asks for the GIL
// too late by unwinding it, which C++ frames, PyTorch's among them, answer with an abort.
#pragma once

namespace tilewright::python {

// Counts a call for the length of a scope, with the GIL held at both ends. Once the interpreter is
// exiting, a thread other than the exiting one sleeps here for good.
class InFlight {
 public:
  InFlight();
  InFlight(const InFlight&) = delete;
  InFlight& operator=(const InFlight&) = delete;
  ~InFlight();
};

// Makes the interpreter wait for those calls, after all its exit functions have run.
void wait_for_calls_at_exit();

}  // namespace tilewright::python
