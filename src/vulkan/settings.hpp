// What the environment changes of every Vulkan device. docs/devices.md lists the variables.
#pragma once

namespace tilewright::vulkan {

struct Settings {
  // Throws ValueError for a value that means nothing.
  static Settings read();

  // TILEWRIGHT_VULKAN_MASK clears these, to show how a device without them would behave.
  bool float64 = true;
  bool matrices = true;
  bool float_atomics = true;
  bool float_modes = true;
  bool exact_division = true;
  bool timestamps = true;
  bool limits = true;  // Those above the specification's minimums.

  bool forces_staging = false;
  double work = 1;  // A factor on the work in one submission.
};

}  // namespace tilewright::vulkan
