// PyPTO 0.2.0's cost model starts several threads, and elects one to run the control flow. The first thread to arrive
// resets the election's counter after it has let the others go, so now and then two are elected. Both then stitch loop
// trips in the same memory, which crashes, hangs or gives wrong cycles. This lets only the first of them run.
//
// A chip starts its one control thread by another entry point, with no election. From 9.1 the cost model does too.
#include <dlfcn.h>

#include <atomic>

namespace {

std::atomic<bool> is_taken;

int call_pyptos(const char* name, void* arguments) {
  void* library = dlopen("libtile_fwk_runtime_stub.so", RTLD_NOW | RTLD_NOLOAD);
  return reinterpret_cast<int (*)(void*)>(dlsym(library, name))(arguments);
}

}  // namespace

extern "C" int PyptoKernelCtrlServerInit(void* arguments) {
  is_taken = false;
  return call_pyptos(__func__, arguments);
}

extern "C" int PyptoKernelCtrlServer(void* arguments) {
  return is_taken.exchange(true) ? 0 : call_pyptos(__func__, arguments);
}
