// RUN: opt-tool %s --to-linalg --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @a_fusion_becomes_one_generic
// CHECK-NEXT:  "ow.launch"({{.+}}) {kernel = "[[KERNEL:[a-z0-9_]+]]"
// CHECK:       func.func @[[KERNEL]]({{.+}} attributes {ow.kernel}
// CHECK:       linalg.generic
// CHECK-NEXT:  ^bb0(%[[IN:.+]]: f32, %{{.+}}: f32)
// CHECK-NEXT:  %[[E:.+]] = math.exp %[[IN]]
// CHECK-NEXT:  %[[T:.+]] = math.tanh %[[E]]
// CHECK-NEXT:  linalg.yield %[[T]]
func.func @a_fusion_becomes_one_generic(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = "ow.fusion"(%x) ({
  ^bb0(%in: tensor<3xf32>):
    %e = "ow.exp"(%in) : (tensor<3xf32>) -> tensor<3xf32>
    %t = "ow.tanh"(%e) : (tensor<3xf32>) -> tensor<3xf32>
    "ow.yield"(%t) : (tensor<3xf32>) -> ()
  }) : (tensor<3xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

// CHECK-LABEL: func.func @equal_kernels_are_shared
// CHECK-NEXT:  "ow.launch"({{.+}}) {kernel = "[[KERNEL:[a-z0-9_]+]]"
// CHECK-NEXT:  "ow.launch"({{.+}}) {kernel = "[[KERNEL]]"
// CHECK:       func.func @[[KERNEL]]
// CHECK:       iterator_types = ["parallel", "parallel", "reduction"]
// CHECK-NOT:   "reduction"
func.func @equal_kernels_are_shared(%x: tensor<2x3xf32>, %v: tensor<3x3xf32>, %w: tensor<3x3xf32>) -> tensor<2x3xf32> {
  %h = "ow.matmul"(%x, %v) : (tensor<2x3xf32>, tensor<3x3xf32>) -> tensor<2x3xf32>
  %y = "ow.matmul"(%h, %w) : (tensor<2x3xf32>, tensor<3x3xf32>) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}

// -----

// CHECK-LABEL: func.func @a_symbolic_size_is_an_argument
// CHECK-NEXT:  "ow.launch"({{.+}} sizes = ["n"]
// CHECK:       func.func {{.+}}, %[[N:.+]]: index)
// CHECK:       tensor.empty(%[[N]])
func.func @a_symbolic_size_is_an_argument(%x: tensor<?x3xf32, ["n"]>) -> tensor<?x3xf32, ["n"]> {
  %y = "ow.exp"(%x) : (tensor<?x3xf32, ["n"]>) -> tensor<?x3xf32, ["n"]>
  return %y : tensor<?x3xf32, ["n"]>
}

// -----

// CHECK-LABEL: func.func @an_index_is_checked_before_it_is_used
// CHECK:       "ow.launch"({{.+}}an index is out of range for an axis of size 5", "model.py", 12
// CHECK:       cf.assert
// CHECK:       tensor.extract
func.func @an_index_is_checked_before_it_is_used(%x: tensor<5x3xf32>, %i: tensor<2xi64>) -> tensor<2x3xf32> {
  %y = "ow.gather"(%x, %i) {axis = 0} : (tensor<5x3xf32>, tensor<2xi64>) -> tensor<2x3xf32> loc("model.py":12:0)
  return %y : tensor<2x3xf32>
}

// -----

// CHECK-LABEL: func.func @linalg_has_no_scan
// CHECK:       "ow.kernel_scan"
func.func @linalg_has_no_scan(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %y = "ow.cumsum"(%x) {axis = 1} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}
