; One pass of Pillow's resize, bit for bit, in portable LLVM IR. native.py compiles it.
;
; The pass filters rows and writes them as columns, so a second call does the vertical pass and
; turns the image back. It takes 21 rows at a time and stores them column by column in a tile.
; A tap of the filter is then one multiplication of 64 lanes: 21 pixels of red, green and blue.
; Pillow sums integers, so the order of the sums changes nothing.

declare double @llvm.fabs.f64(double)
declare double @llvm.copysign.f64(double, double)
declare double @llvm.maxnum.f64(double, double)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
declare <64 x i32> @llvm.smin.v64i32(<64 x i32>, <64 x i32>)
declare <64 x i32> @llvm.smax.v64i32(<64 x i32>, <64 x i32>)

; The input pixels that make one output pixel.
%Window = type { i64, i64 }  ; the first, and how many

; Scales rows of `width` pixels to `scaled`, and computes `count` of those from `first` on.
; A source pixel is read as four bytes, of which the last is ignored.
define void @resize_rows(
    ptr noalias %source, i64 %rows, i64 %width, i64 %row_stride, i64 %pixel_stride,
    ptr noalias %target, i64 %target_stride,  ; `count` lines, with room for 64 bytes more
    i64 %scaled, i64 %first, i64 %count, i1 %is_box,
    ptr noalias %tile,                        ; scratch: [width, 64] bytes
    ptr noalias %windows,                     ; scratch: [count] windows
    ptr noalias %weights, i64 %most_taps      ; scratch: [count, most_taps] of 8 bytes
) {
start:
  br label %weigh

weigh:  ; for each output pixel
  %i = phi i64 [0, %start], [%i.next, %weigh]
  %position = add i64 %first, %i
  %row_of_weights = mul i64 %i, %most_taps
  %weights.i = getelementptr i64, ptr %weights, i64 %row_of_weights
  %window = call %Window @find_weights(i64 %width, i64 %scaled, i64 %position, i1 %is_box, ptr %weights.i)
  %window.at = getelementptr %Window, ptr %windows, i64 %i
  store %Window %window, ptr %window.at
  %i.next = add i64 %i, 1
  %more_weights = icmp slt i64 %i.next, %count
  br i1 %more_weights, label %weigh, label %bounds

bounds:  ; the input columns that any window reads
  %left = load i64, ptr %windows
  %last_from = extractvalue %Window %window, 0
  %last_taps = extractvalue %Window %window, 1
  %right = add i64 %last_from, %last_taps
  br label %strip

strip:  ; for each 21 rows
  %top = phi i64 [0, %bounds], [%top.next, %strip.end]
  %strip.offset = mul i64 %top, %row_stride
  %strip.source = getelementptr i8, ptr %source, i64 %strip.offset
  %strip.target = getelementptr [3 x i8], ptr %target, i64 %top
  %rows_left = sub i64 %rows, %top
  call void @fill_tile(ptr %tile, ptr %strip.source, i64 %rows_left, i64 %left, i64 %right, i64 %row_stride, i64 %pixel_stride)
  br label %pixel

pixel:  ; for each output pixel
  %x = phi i64 [0, %strip], [%x.next, %pixel]
  %x.window.at = getelementptr %Window, ptr %windows, i64 %x
  %x.window = load %Window, ptr %x.window.at
  %x.row = mul i64 %x, %most_taps
  %x.weights = getelementptr i64, ptr %weights, i64 %x.row
  %x.offset = mul i64 %x, %target_stride
  %x.target = getelementptr i8, ptr %strip.target, i64 %x.offset
  call void @filter(ptr %x.target, ptr %tile, %Window %x.window, ptr %x.weights)
  %x.next = add i64 %x, 1
  %more_pixels = icmp slt i64 %x.next, %count
  br i1 %more_pixels, label %pixel, label %strip.end

strip.end:
  %top.next = add i64 %top, 21
  %more_rows = icmp slt i64 %top.next, %rows
  br i1 %more_rows, label %strip, label %end

end:
  ret void
}

; tile[column][row] = source[row][column], for up to 21 rows and the columns from left to right.
; It takes 16 columns at a time, so that each cache line of the source is finished at once.
define internal void @fill_tile(
    ptr noalias %tile, ptr noalias %source, i64 %rows_left, i64 %left, i64 %right, i64 %row_stride, i64 %pixel_stride
) {
start:
  %rows = call i64 @llvm.smin.i64(i64 %rows_left, i64 21)
  br label %block

block:
  %from = phi i64 [%left, %start], [%from.next, %block.end]
  %from.next = add i64 %from, 16
  %to = call i64 @llvm.smin.i64(i64 %from.next, i64 %right)
  br label %row

row:
  %y = phi i64 [0, %block], [%y.next, %row.end]
  %row.offset = mul i64 %y, %row_stride
  %row.source = getelementptr i8, ptr %source, i64 %row.offset
  br label %pixel

pixel:  ; The next row overwrites the fourth byte.
  %x = phi i64 [%from, %row], [%x.next, %pixel]
  %offset = mul i64 %x, %pixel_stride
  %read = getelementptr i8, ptr %row.source, i64 %offset
  %rgbx = load i32, ptr %read, align 1
  %column = getelementptr [64 x i8], ptr %tile, i64 %x
  %write = getelementptr [3 x i8], ptr %column, i64 %y
  store i32 %rgbx, ptr %write, align 1
  %x.next = add i64 %x, 1
  %more_pixels = icmp slt i64 %x.next, %to
  br i1 %more_pixels, label %pixel, label %row.end

row.end:
  %y.next = add i64 %y, 1
  %more_rows = icmp slt i64 %y.next, %rows
  br i1 %more_rows, label %row, label %block.end

block.end:
  %more_blocks = icmp slt i64 %from.next, %right
  br i1 %more_blocks, label %block, label %end

end:
  ret void
}

; target = clip((2^21 + sum of weight * column of the tile) >> 22), for 21 pixels.
define internal void @filter(ptr noalias %target, ptr noalias %tile, %Window %window, ptr noalias %weights) {
start:
  %from = extractvalue %Window %window, 0
  %taps = extractvalue %Window %window, 1
  %columns = getelementptr [64 x i8], ptr %tile, i64 %from
  br label %tap

tap:
  %k = phi i64 [0, %start], [%k.next, %tap]
  %sum = phi <64 x i32> [splat (i32 2097152), %start], [%sum.next, %tap]
  %column = getelementptr [64 x i8], ptr %columns, i64 %k
  %bytes = load <64 x i8>, ptr %column, align 1
  %values = zext <64 x i8> %bytes to <64 x i32>
  %weight.at = getelementptr i64, ptr %weights, i64 %k
  %weight = load <1 x i32>, ptr %weight.at
  %in_each_lane = shufflevector <1 x i32> %weight, <1 x i32> poison, <64 x i32> zeroinitializer
  %products = mul <64 x i32> %values, %in_each_lane
  %sum.next = add <64 x i32> %sum, %products
  %k.next = add i64 %k, 1
  %more = icmp slt i64 %k.next, %taps
  br i1 %more, label %tap, label %end

end:
  %whole = ashr <64 x i32> %sum.next, splat (i32 22)
  %positive = call <64 x i32> @llvm.smax.v64i32(<64 x i32> %whole, <64 x i32> zeroinitializer)
  %clipped = call <64 x i32> @llvm.smin.v64i32(<64 x i32> %positive, <64 x i32> splat (i32 255))
  %result = trunc <64 x i32> %clipped to <64 x i8>
  store <64 x i8> %result, ptr %target, align 1
  ret void
}

; The window of the output pixel at `position`, and its weights, with 22 fractional bits.
; Rounding decides them, so each floating-point operation is Pillow's, in Pillow's order.
define internal %Window @find_weights(i64 %width, i64 %scaled, i64 %position, i1 %is_box, ptr %weights) {
start:
  %width.f = sitofp i64 %width to double
  %scaled.f = sitofp i64 %scaled to double
  %scale = fdiv double %width.f, %scaled.f
  %stretch = call double @llvm.maxnum.f64(double %scale, double 1.0)
  %shrink = fdiv double 1.0, %stretch
  %radius = select i1 %is_box, double 0.5, double 2.0
  %reach = fmul double %radius, %stretch
  %position.f = sitofp i64 %position to double
  %middle = fadd double %position.f, 0.5
  %centre = fmul double %middle, %scale
  %low = fsub double %centre, %reach
  %low.rounded = call i64 @round(double %low)
  %from = call i64 @llvm.smax.i64(i64 %low.rounded, i64 0)
  %high = fadd double %centre, %reach
  %high.rounded = call i64 @round(double %high)
  %to = call i64 @llvm.smin.i64(i64 %high.rounded, i64 %width)
  %taps = sub i64 %to, %from
  br label %sample

sample:  ; weights[k] = curve((from + k - centre + 0.5) * shrink)
  %k = phi i64 [0, %start], [%k.next, %sample]
  %total = phi double [0.0, %start], [%total.next, %sample]
  %x = add i64 %from, %k
  %x.f = sitofp i64 %x to double
  %to_edge = fsub double %x.f, %centre
  %to_middle = fadd double %to_edge, 0.5
  %distance = fmul double %to_middle, %shrink
  %height = call double @curve(double %distance, i1 %is_box)
  %height.at = getelementptr i64, ptr %weights, i64 %k
  store double %height, ptr %height.at
  %total.next = fadd double %total, %height
  %k.next = add i64 %k, 1
  %more_samples = icmp slt i64 %k.next, %taps
  br i1 %more_samples, label %sample, label %normalise

normalise:  ; weights[j] = round(weights[j] / total * 2^22)
  %j = phi i64 [0, %sample], [%j.next, %normalise]
  %weight.at = getelementptr i64, ptr %weights, i64 %j
  %raw = load double, ptr %weight.at
  %share = fdiv double %raw, %total.next
  %fixed = fmul double %share, 4194304.0
  %rounded = call i64 @round(double %fixed)
  %weight = trunc i64 %rounded to i32
  store i32 %weight, ptr %weight.at
  %j.next = add i64 %j, 1
  %more_weights = icmp slt i64 %j.next, %taps
  br i1 %more_weights, label %normalise, label %end

end:
  %half_filled = insertvalue %Window poison, i64 %from, 0
  %window = insertvalue %Window %half_filled, i64 %taps, 1
  ret %Window %window
}

; The box filter, or the bicubic one with a = -0.5.
define internal double @curve(double %distance, i1 %is_box) {
  %past_left = fcmp ogt double %distance, -0.5
  %before_right = fcmp ole double %distance, 0.5
  %inside = and i1 %past_left, %before_right
  %box = uitofp i1 %inside to double

  %x = call double @llvm.fabs.f64(double %distance)
  %near.1 = fmul double %x, 1.5  ; under 1: (1.5 x - 2.5) x x + 1
  %near.2 = fsub double %near.1, 2.5
  %near.3 = fmul double %near.2, %x
  %near.4 = fmul double %near.3, %x
  %near = fadd double %near.4, 1.0
  %far.1 = fsub double %x, 5.0  ; under 2: (((x - 5) x + 8) x - 4) * -0.5
  %far.2 = fmul double %far.1, %x
  %far.3 = fadd double %far.2, 8.0
  %far.4 = fmul double %far.3, %x
  %far.5 = fsub double %far.4, 4.0
  %far = fmul double %far.5, -0.5
  %is_near = fcmp olt double %x, 1.0
  %is_far = fcmp olt double %x, 2.0
  %outer = select i1 %is_far, double %far, double 0.0
  %bicubic = select i1 %is_near, double %near, double %outer

  %height = select i1 %is_box, double %box, double %bicubic
  ret double %height
}

; Half rounds away from zero.
define internal i64 @round(double %x) {
  %half = call double @llvm.copysign.f64(double 0.5, double %x)
  %moved = fadd double %x, %half
  %whole = fptosi double %moved to i64
  ret i64 %whole
}
