// RUN: opt-tool %s --fuse --to-linalg --to-gpu --target vulkan --split-input-file | FileCheck %s
// RUN: opt-tool %s --fuse --lower --target vulkan --split-input-file | FileCheck %s --check-prefix=SPIRV
// RUN: opt-tool %s --fuse --lower --target cuda --split-input-file | FileCheck %s --check-prefix=NVVM
// RUN: opt-tool %s --fuse --lower --target opencl --split-input-file | FileCheck %s --check-prefix=CL

// A thread loads and stores a whole vector, in no loop.
// CHECK-LABEL: gpu.func @kernel_neg
// CHECK-NOT:     scf.for
// CHECK:         spirv.Load "PhysicalStorageBuffer" %{{.+}} ["Aligned", 16] : vector<4xf32>
// CHECK-COUNT-4: arith.negf
// CHECK:         spirv.Store "PhysicalStorageBuffer" %{{.+}}, %{{.+}} ["Aligned", 16] : vector<4xf32>
// SPIRV-LABEL: spirv.func @kernel_neg
// SPIRV:         spirv.FNegate
// NVVM-LABEL:  llvm.func @kernel_neg
// NVVM:          llvm.load %{{.+}} : !llvm.ptr<1> -> vector<4xf32>
// CL-LABEL:    kernel void kernel_neg
// CL:            float4 {{v[0-9]+}} = *(global any_float4*)
// CL-COUNT-4:    float {{v[0-9]+}} = -v
func.func @elementwise(%x: tensor<96x40xf32>) -> tensor<96x40xf32> {
  %y = "ow.negate"(%x) : (tensor<96x40xf32>) -> tensor<96x40xf32>
  return %y : tensor<96x40xf32>
}

// -----

// Subgroups fold by shuffles, and meet in workgroup memory. Drivers may not reorder the sums.
// CHECK-LABEL:   gpu.module @kernel_sum
// CHECK:           spirv.GlobalVariable @{{.+}}Workgroup>
// CHECK-COUNT-5:   gpu.shuffle xor
// CHECK:           gpu.barrier
// SPIRV-LABEL:   spirv.func @kernel_sum
// SPIRV:           spirv.GroupNonUniformShuffleXor <Subgroup>
// SPIRV:           spirv.FAdd {{.+}}no_contraction
// SPIRV:           spirv.ControlBarrier
// NVVM-LABEL:    llvm.func @kernel_sum
// NVVM-COUNT-5:    nvvm.shfl.sync bfly
// NVVM:            llvm.store {{.+}} !llvm.ptr<3>
// NVVM:            nvvm.barrier
// CL-LABEL:      kernel void kernel_sum
// CL:              local float
// CL:              barrier(CLK_LOCAL_MEM_FENCE
func.func @rows(%x: tensor<3x1024xf32>) -> tensor<3x1xf32> {
  %y = "ow.sum"(%x) {axis = array<i64: 1>} : (tensor<3x1024xf32>) -> tensor<3x1xf32>
  return %y : tensor<3x1xf32>
}

// -----

// Panels pass through workgroup memory, and each thread keeps 4 x 4 sums.
// CHECK-LABEL:    gpu.module @kernel_
// CHECK-COUNT-2:    spirv.GlobalVariable @{{.+}}Workgroup>
// CHECK-COUNT-16:   spirv.Variable : !spirv.ptr<f32, Function>
// CHECK:            scf.for
// CHECK:              gpu.barrier
// CHECK-COUNT-128:    math.fma
// SPIRV:          spirv.GL.Fma
// NVVM:           llvm.load %{{.+}} : !llvm.ptr<3> -> vector<4xf32>
// NVVM:           llvm.call_intrinsic "llvm.fma"
func.func @product(%a: tensor<96x40xf32>, %b: tensor<40x72xf32>) -> tensor<96x72xf32> {
  %c = "ow.matmul"(%a, %b) : (tensor<96x40xf32>, tensor<40x72xf32>) -> tensor<96x72xf32>
  return %c : tensor<96x72xf32>
}
