// Puts the pass in clang's pipeline, which LLVM's C interface cannot do.

#include <llvm/IR/Module.h>
#include <llvm/Passes/PassBuilder.h>
#include <llvm/Transforms/IPO/AlwaysInliner.h>

using namespace llvm;

extern "C" void farlane_instrument(LLVMModuleRef);

namespace {
struct Farlane : PassInfoMixin<Farlane> {
    PreservedAnalyses run(Module &module, ModuleAnalysisManager &)
    {
        farlane_instrument(wrap(&module));
        return PreservedAnalyses::none();
    }

    static bool isRequired() { return true; }
};
} // namespace

// Any earlier, the checks would hinder inlining; any later, stores would have been vectorised.
extern "C" void farlane_join(PassBuilder &builder)
{
    builder.registerOptimizerEarlyEPCallback([](ModulePassManager &passes, OptimizationLevel) {
        passes.addPass(Farlane());
        passes.addPass(AlwaysInlinerPass());
    });
}
