; The sums of an image's bytes over a grid of cells, for phash.py.

declare i64 @llvm.vector.reduce.add.v32i64(<32 x i64>)
declare <32 x i1> @llvm.get.active.lane.mask.v32i1.i64(i64, i64)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

; sums[row][column], as doubles. A cell runs from its entry in `tops` and `lefts` to the next one,
; and is never empty. This reads up to 31 bytes past the end of a row.
define void @sum_cells(
    ptr %source, i64 %row_stride, i64 %pixel_stride,
    ptr %tops, i64 %rows, ptr %lefts, i64 %columns, ptr noalias %sums
) {
start:
  %cells = mul i64 %rows, %columns
  br label %cell

cell:
  %i = phi i64 [0, %start], [%i.next, %cell.end]
  %row = udiv i64 %i, %columns
  %column = urem i64 %i, %columns
  %top.at = getelementptr i64, ptr %tops, i64 %row
  %top = load i64, ptr %top.at
  %bottom.at = getelementptr i64, ptr %top.at, i64 1
  %bottom = load i64, ptr %bottom.at
  %left.at = getelementptr i64, ptr %lefts, i64 %column
  %left = load i64, ptr %left.at
  %right.at = getelementptr i64, ptr %left.at, i64 1
  %right = load i64, ptr %right.at
  %from = mul i64 %left, %pixel_stride
  %to = mul i64 %right, %pixel_stride
  br label %strip

strip:  ; for each 32 bytes across the cell
  %x = phi i64 [%from, %cell], [%x.next, %strip.end]
  %total = phi i64 [0, %cell], [%total.next, %strip.end]
  %strip.source = getelementptr i8, ptr %source, i64 %x
  br label %line

line:  ; for each row of pixels down the cell
  %y = phi i64 [%top, %strip], [%y.next, %line]
  %sum = phi <32 x i32> [zeroinitializer, %strip], [%sum.next, %line]
  %offset = mul i64 %y, %row_stride
  %read = getelementptr i8, ptr %strip.source, i64 %offset
  %ahead = getelementptr i8, ptr %read, i64 128  ; The CPU does not foresee the next strips.
  call void @llvm.prefetch.p0(ptr %ahead, i32 0, i32 2, i32 1)
  %bytes = load <32 x i8>, ptr %read, align 1
  %values = zext <32 x i8> %bytes to <32 x i32>
  %sum.next = add <32 x i32> %sum, %values
  %y.next = add i64 %y, 1
  %more_lines = icmp slt i64 %y.next, %bottom
  br i1 %more_lines, label %line, label %strip.end

strip.end:
  %inside = call <32 x i1> @llvm.get.active.lane.mask.v32i1.i64(i64 %x, i64 %to)
  %kept = select <32 x i1> %inside, <32 x i32> %sum.next, <32 x i32> zeroinitializer
  %wide = zext <32 x i32> %kept to <32 x i64>
  %strip.total = call i64 @llvm.vector.reduce.add.v32i64(<32 x i64> %wide)
  %total.next = add i64 %total, %strip.total
  %x.next = add i64 %x, 32
  %more_strips = icmp slt i64 %x.next, %to
  br i1 %more_strips, label %strip, label %cell.end

cell.end:
  %total.f = sitofp i64 %total.next to double
  %write = getelementptr double, ptr %sums, i64 %i
  store double %total.f, ptr %write
  %i.next = add i64 %i, 1
  %more_cells = icmp slt i64 %i.next, %cells
  br i1 %more_cells, label %cell, label %end

end:
  ret void
}
