// The program that runs an extension's host code. It reports the bindings, and makes one call.
#pragma once

#include <jaxkern/extension/host.h>

#include <csignal>

int main() {
  using namespace jaxkern::extension;
  const Site nowhere("", 0);
  for (const int signal : {SIGSEGV, SIGBUS}) {
    std::signal(signal, [](int) { fail("fault", at::Tensor::last_pointer_site, {}); });
  }
  try {
    for (const auto bind : binders) bind();
    send("return", nowhere, functions.at(ask<int>("ready", nowhere, {}))());
  } catch (const c10::Error& error) {
    fail("error", error.site, {error.python_type, error.what()});
  } catch (const std::exception& error) {
    fail("error", nowhere, {"RuntimeError", error.what()});
  }
}
