// RUN: opt-tool %s --fuse --lower --target sm_80 | FileCheck %s --check-prefix=SM80
// RUN: opt-tool %s --fuse --lower --target sm_90 | FileCheck %s --check-prefix=SM90
// RUN: opt-tool %s --fuse --lower --target vulkan-matrix | FileCheck %s --check-prefix=MATRIX
// RUN: opt-tool %s --fuse --lower --target vulkan | FileCheck %s --check-prefix=PLAIN

// The right operand lies by rows of the depth, so it is read transposed and never rearranged.
// SM80:      cp.async.cg.shared.global
// SM80:      ldmatrix.sync.aligned.m8n8.x4.shared.b16
// SM80:      ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16
// SM80:      mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
// SM90:      fence.proxy.async
// SM90-NEXT: nvvm.barrier
// SM90:      wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {{.+}}, 1, 1, 1, 0, 1;
// MATRIX:    spirv.KHR.CooperativeMatrixMulAdd
// PLAIN-NOT: CooperativeMatrix
// PLAIN:     spirv.GL.Fma
!a = tensor<96x128xf16, {device = "gpu:0", dims = []}>
!b = tensor<128x72xf16, {device = "gpu:0", dims = []}>
!c = tensor<96x72xf16, {device = "gpu:0", dims = []}>
func.func @halves(%a: !a, %b: !b) -> !c {
  %c = "ow.matmul"(%a, %b) : (!a, !b) -> !c
  return %c : !c
}
