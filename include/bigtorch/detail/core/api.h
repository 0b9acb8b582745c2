#pragma once

/// Marks what the shared library exports: the public functions and classes that it defines, and the
/// few in `detail` that public headers call. Every other symbol is hidden.
#define BIGTORCH_API __attribute__((visibility("default")))
