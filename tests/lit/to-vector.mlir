// RUN: opt-tool %s --fuse --to-linalg --to-vector --split-input-file | FileCheck %s

// Vector widths and tile sizes follow the host, so no check names one.

// CHECK-LABEL: module {
// CHECK-NOT:   {{linalg\.|"ow\.|tensor<}}
// CHECK:       scf.for
// CHECK:       arith.addf {{.+}} : vector<{{[0-9]+}}xf32>
// CHECK-NOT:   {{linalg\.|"ow\.|tensor<}}
func.func @elementwise_work_is_a_loop_over_vectors(%x: tensor<?xf32, ["n"]>, %y: tensor<?xf32, ["n"]>) -> tensor<?xf32, ["n"]> {
  %z = "ow.add"(%x, %y) : (tensor<?xf32, ["n"]>, tensor<?xf32, ["n"]>) -> tensor<?xf32, ["n"]>
  return %z : tensor<?xf32, ["n"]>
}

// -----

// CHECK-LABEL: module {
// CHECK:       scf.for
// CHECK:       fma {{.+}} : vector<{{[0-9]+}}xf32>
// CHECK:       fma {{.+}} : vector<{{[0-9]+}}xf32>
func.func @a_matmul_is_a_tile_of_multiply_adds(%x: tensor<24x30xf32>, %w: tensor<30x64xf32>) -> tensor<24x64xf32> {
  %y = "ow.matmul"(%x, %w) : (tensor<24x30xf32>, tensor<30x64xf32>) -> tensor<24x64xf32>
  return %y : tensor<24x64xf32>
}

// -----

// CHECK-LABEL: module {
// CHECK-NOT:   math.exp
// CHECK:       fma {{.+}} : vector<{{[0-9]+}}xf32>
// CHECK-NOT:   math.exp
func.func @exp_is_vector_arithmetic(%x: tensor<?xf32, ["n"]>) -> tensor<?xf32, ["n"]> {
  %y = "ow.exp"(%x) : (tensor<?xf32, ["n"]>) -> tensor<?xf32, ["n"]>
  return %y : tensor<?xf32, ["n"]>
}
