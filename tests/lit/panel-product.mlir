// RUN: opt-tool %s --decompose --split-input-file | FileCheck %s
// RUN: opt-tool %s --fuse --to-linalg --split-input-file | FileCheck %s --check-prefix=LINALG

// CHECK-LABEL: func.func @eight_bit_rows_meet_panels
// CHECK:         %[[LEVELS:.+]] = "ow.as_words"
// CHECK:         %[[UNITS:.+]] = "ow.to_panels"{{.*}} -> tensor<2x3x1x1x32xf16>
// CHECK:         %[[WORDS:.+]] = "ow.to_panels"{{.*}} -> tensor<2x3x1x4x32xi32>
// CHECK:         "ow.panel_product"(%[[UNITS]], %[[WORDS]], %[[LEVELS]],
// LINALG-LABEL: func.func @eight_bit_rows_meet_panels
// LINALG:         iterator_types = {{.*}}"reduction"
// LINALG:         arith.muli
func.func @eight_bit_rows_meet_panels(%x: tensor<5x96xf32>, %q: tensor<40x54xui8>) -> tensor<5x40xf32> {
  %y = "ow.qmatmul"(%x, %q) {encoding = "Q4_0", activations = "int8"} : (tensor<5x96xf32>, tensor<40x54xui8>) -> tensor<5x40xf32>
  return %y : tensor<5x40xf32>
}

// -----

// CHECK-LABEL: func.func @less_than_a_panel_is_a_contraction
// CHECK:         %[[WEIGHTS:.+]] = "ow.dequantize"
// CHECK:         "ow.contract"(%{{.+}}, %[[WEIGHTS]])
func.func @less_than_a_panel_is_a_contraction(%x: tensor<5x96xf32>, %q: tensor<7x54xui8>) -> tensor<5x7xf32> {
  %y = "ow.qmatmul"(%x, %q) {encoding = "Q4_0"} : (tensor<5x96xf32>, tensor<7x54xui8>) -> tensor<5x7xf32>
  return %y : tensor<5x7xf32>
}
