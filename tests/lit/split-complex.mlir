// RUN: opt-tool %s --split-complex --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @a_product_is_four_real_ones
// CHECK-SAME:  (%[[X:.+]]: tensor<3xf32>, %[[Y:.+]]: tensor<3xf32>, %[[U:.+]]: tensor<3xf32>, %[[V:.+]]: tensor<3xf32>)
// CHECK-NEXT:  %[[XU:.+]] = "ow.mul"(%[[X]], %[[U]])
// CHECK-NEXT:  %[[YV:.+]] = "ow.mul"(%[[Y]], %[[V]])
// CHECK-NEXT:  %[[REAL:.+]] = "ow.sub"(%[[XU]], %[[YV]])
// CHECK-NEXT:  %[[XV:.+]] = "ow.mul"(%[[X]], %[[V]])
// CHECK-NEXT:  %[[YU:.+]] = "ow.mul"(%[[Y]], %[[U]])
// CHECK-NEXT:  %[[IMAG:.+]] = "ow.add"(%[[XV]], %[[YU]])
// CHECK-NEXT:  return %[[REAL]], %[[IMAG]]
func.func @a_product_is_four_real_ones(%x: tensor<3xf32>, %y: tensor<3xf32>, %u: tensor<3xf32>, %v: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>) {
  %a = "ow.complex"(%x, %y) : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xcomplex<f32>>
  %b = "ow.complex"(%u, %v) : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xcomplex<f32>>
  %c = "ow.mul"(%a, %b) : (tensor<3xcomplex<f32>>, tensor<3xcomplex<f32>>) -> tensor<3xcomplex<f32>>
  %real = "ow.real"(%c) : (tensor<3xcomplex<f32>>) -> tensor<3xf32>
  %imag = "ow.imag"(%c) : (tensor<3xcomplex<f32>>) -> tensor<3xf32>
  return %real, %imag : tensor<3xf32>, tensor<3xf32>
}

// -----

// CHECK-LABEL: func.func @only_arguments_and_results_are_interleaved
// CHECK:       "ow.as_pairs"({{.+}}) : (tensor<3xcomplex<f64>>) -> tensor<3x2xf64>
// CHECK-NOT:   complex<
// CHECK:       "ow.negate"({{.+}}) : (tensor<3xf64>)
// CHECK-NEXT:  "ow.negate"({{.+}}) : (tensor<3xf64>)
// CHECK-NOT:   complex<
// CHECK:       %[[PAIRS:.+]] = "ow.concat"
// CHECK-NEXT:  %[[Z:.+]] = "ow.as_complex"(%[[PAIRS]])
// CHECK-NEXT:  return %[[Z]]
func.func @only_arguments_and_results_are_interleaved(%z: tensor<3xcomplex<f64>>) -> tensor<3xcomplex<f64>> {
  %y = "ow.negate"(%z) : (tensor<3xcomplex<f64>>) -> tensor<3xcomplex<f64>>
  return %y : tensor<3xcomplex<f64>>
}

// -----

// CHECK-LABEL: func.func @a_padding_is_real
// CHECK:       %[[REAL:.+]] = "ow.pad"({{.+}}value = 7
// CHECK-NEXT:  %[[IMAG:.+]] = "ow.pad"({{.+}}) {paddings = array<i64: 1, 0>}
// CHECK-NEXT:  return %[[REAL]], %[[IMAG]]
func.func @a_padding_is_real(%x: tensor<3xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %z = "ow.complex"(%x, %x) : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xcomplex<f32>>
  %y = "ow.pad"(%z) {paddings = array<i64: 1, 0>, value = 7} : (tensor<3xcomplex<f32>>) -> tensor<4xcomplex<f32>>
  %real = "ow.real"(%y) : (tensor<4xcomplex<f32>>) -> tensor<4xf32>
  %imag = "ow.imag"(%y) : (tensor<4xcomplex<f32>>) -> tensor<4xf32>
  return %real, %imag : tensor<4xf32>, tensor<4xf32>
}
