// PyPTO's interpreter writes every input of every task to a file, and in a traced run every op's result too. For a
// layer of experts that is tens of gigabytes. We read only the kernel's outputs, so this drops the other files.
#include <dlfcn.h>

#include <cstring>

// FunctionInterpreter::DumpTensorBinary(const shared_ptr<LogicalTensorData>&, std::string), with a bool from 9.1.
#define DUMP "_ZN3npu8tile_fwk19FunctionInterpreter16DumpTensorBinaryERKSt10shared_ptrINS0_17LogicalTensorDataEE"
// A build of PyPTO has either of the library's two std::strings.
#define OLD_STRING "Ss"
#define NEW_STRING "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"

// Either arrives as its address, and starts with a pointer to its characters. A function with no bool ignores ours.
static void dump_if_result(const char* symbol, void* interpreter, void* tensor, const char** file, bool is_raw) {
  if (!std::strstr(*file, "tensor_graph~")) return;
  void* pyptos = dlsym(dlopen("libtile_fwk_interface.so", RTLD_NOW | RTLD_NOLOAD), symbol);
  reinterpret_cast<void (*)(void*, void*, const char**, bool)>(pyptos)(interpreter, tensor, file, is_raw);
}

#define OVERRIDE(name, symbol)                                                 \
  void name(void*, void*, const char**, bool) asm(symbol);                     \
  void name(void* interpreter, void* tensor, const char** file, bool is_raw) { \
    dump_if_result(symbol, interpreter, tensor, file, is_raw);                 \
  }

OVERRIDE(dump_of_the_wheel, DUMP OLD_STRING)
OVERRIDE(dump_with_old_string, DUMP OLD_STRING "b")
OVERRIDE(dump_with_new_string, DUMP NEW_STRING "b")
