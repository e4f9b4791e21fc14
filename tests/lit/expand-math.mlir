// RUN: opt-tool %s --to-linalg --expand-math --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @elementary_functions_become_polynomials
// CHECK:       linalg.generic
// CHECK-NOT:   math.{{exp|log|tanh|erf|sin}}
// CHECK:       math.fma
// CHECK-NOT:   math.{{exp|log|tanh|erf|sin}}
func.func @elementary_functions_become_polynomials(%x: tensor<3xf32>) -> tensor<3xf32> {
  %a = "ow.exp"(%x) : (tensor<3xf32>) -> tensor<3xf32>
  %b = "ow.log"(%a) : (tensor<3xf32>) -> tensor<3xf32>
  %c = "ow.tanh"(%b) : (tensor<3xf32>) -> tensor<3xf32>
  %d = "ow.erf"(%c) : (tensor<3xf32>) -> tensor<3xf32>
  %e = "ow.sin"(%d) : (tensor<3xf32>) -> tensor<3xf32>
  return %e : tensor<3xf32>
}

// -----

// CHECK-LABEL: func.func @a_square_root_is_an_instruction_and_stays
// CHECK:       %[[ROOT:.+]] = math.sqrt
// CHECK-NEXT:  linalg.yield %[[ROOT]]
func.func @a_square_root_is_an_instruction_and_stays(%x: tensor<3xf64>) -> tensor<3xf64> {
  %y = "ow.sqrt"(%x) : (tensor<3xf64>) -> tensor<3xf64>
  return %y : tensor<3xf64>
}
