// RUN: opt-tool %s --to-llvm --split-input-file | FileCheck %s

// CHECK-LABEL: llvm.func @loops_and_vectors_become_llvm
// CHECK-NOT:   {{scf\.|arith\.|vector\.|unrealized}}
// CHECK:       llvm.cond_br
// CHECK:       llvm.intr.fmuladd
// CHECK-NOT:   {{scf\.|arith\.|vector\.|unrealized}}
func.func @loops_and_vectors_become_llvm(%x: vector<4xf32>, %count: index) -> vector<4xf32> {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %y = scf.for %i = %zero to %count step %one iter_args(%sum = %x) -> vector<4xf32> {
    %next = vector.fma %x, %x, %sum : vector<4xf32>
    scf.yield %next : vector<4xf32>
  }
  return %y : vector<4xf32>
}
