// PyPTO's interpreter writes every input of every task to a file, and in a traced run every op's result too. For a
// layer of experts that is tens of gigabytes. We read only the kernel's outputs, so this drops the other files.
#include <dlfcn.h>

#include <cstring>

// FunctionInterpreter::DumpTensorBinary(const shared_ptr<LogicalTensorData>&, std::string), with a bool from 9.1.
#define DUMP "_ZN3npu8tile_fwk19FunctionInterpreter16DumpTensorBinaryERKSt10shared_ptrINS0_17LogicalTensorDataEESs"

// A std::string argument arrives as its address, and starts with a pointer to its characters.
void dump(void* interpreter, void* tensor, const char** file) asm(DUMP);
void dump(void* interpreter, void* tensor, const char** file, bool is_raw) asm(DUMP "b");

template <class... Rest>
static void dump_if_result(const char* symbol, void* interpreter, void* tensor, const char** file, Rest... rest) {
  if (!std::strstr(*file, "tensor_graph~")) return;
  void* pyptos = dlsym(dlopen("libtile_fwk_interface.so", RTLD_NOW | RTLD_NOLOAD), symbol);
  reinterpret_cast<void (*)(void*, void*, const char**, Rest...)>(pyptos)(interpreter, tensor, file, rest...);
}

void dump(void* interpreter, void* tensor, const char** file) { dump_if_result(DUMP, interpreter, tensor, file); }

void dump(void* interpreter, void* tensor, const char** file, bool is_raw) {
  dump_if_result(DUMP "b", interpreter, tensor, file, is_raw);
}
