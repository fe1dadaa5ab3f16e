; The checks that the pass calls, and that are then inlined. They settle the first open pool and
; ordinary memory with branches that predict well, and leave the rest to libfarlane_pool.so.
;
; A table indexed by a pointer's tag would need no branch, but would put a load between each
; pointer and its use, which is most of the time of a walk through a tree.

; The first pool's origin, base and size; the first address and the length of the program, and of
; its libraries.
@farlane_pool_hot = external global [7 x i64]
@farlane.symbols = external global i8
@farlane.copies = external global i8

declare i64 @farlane_pool_decode(i64) #1
declare i64 @farlane_pool_encode(i64) #1
declare i64 @farlane_pool_number(ptr, i64) #1
declare i64 @farlane_pool_keep(ptr, i64, ptr) #2
declare void @farlane_pool_note(ptr, i64) #2
declare void @farlane_pool_settle(ptr) nounwind
declare void @farlane_pool_inspect(ptr, ptr) nounwind
declare void @farlane_pool_copied(ptr, ptr, i64, ptr) nounwind
declare i32 @farlane_pool_compared(ptr, ptr, i64, i32) nounwind
declare void @farlane_pool_qsort(ptr, i64, i64, ptr)
declare void @farlane_pool_register(ptr, ptr) nounwind
declare void @farlane_pool_unregister(ptr) nounwind

@llvm.global_ctors = appending global [1 x { i32, ptr, ptr }] [{ i32, ptr, ptr } { i32 1, ptr @farlane.load, ptr null }]
@llvm.global_dtors = appending global [1 x { i32, ptr, ptr }] [{ i32, ptr, ptr } { i32 1, ptr @farlane.unload, ptr null }]

; The second argument only keeps that table from being dropped.
define internal void @farlane.load() nounwind {
  call void @farlane_pool_register(ptr @farlane.symbols, ptr @farlane.copies)
  ret void
}

define internal void @farlane.unload() nounwind {
  call void @farlane_pool_unregister(ptr @farlane.symbols)
  ret void
}

define i64 @farlane.hot(i64 %index) #0 {
  %place = getelementptr i64, ptr @farlane_pool_hot, i64 %index
  %word = load atomic i64, ptr %place unordered, align 8
  ret i64 %word
}

; Whether it lies where pools are mapped.
define i1 @farlane.is_in_zone(i64 %address) #0 {
  %top = lshr i64 %address, 40
  %offset = sub i64 %top, u0x11
  %is = icmp ult i64 %offset, u0x3f
  ret i1 %is
}

define i1 @farlane.points_in_zone(ptr %pointer) #0 {
  %address = ptrtoint ptr %pointer to i64
  %is = call i1 @farlane.is_in_zone(i64 %address)
  ret i1 %is
}

define i1 @farlane.is_in_range(i64 %address, i64 %index) #0 {
  %next = add i64 %index, 1
  %start = call i64 @farlane.hot(i64 %index)
  %length = call i64 @farlane.hot(i64 %next)
  %offset = sub i64 %address, %start
  %is = icmp ult i64 %offset, %length
  ret i1 %is
}

; An integer is cast to a pointer.
define ptr @farlane.decode(i64 %word) #0 {
entry:
  %origin = call i64 @farlane.hot(i64 0)
  %base = call i64 @farlane.hot(i64 1)
  %size = call i64 @farlane.hot(i64 2)
  %offset = sub i64 %word, %origin
  %is_hot = icmp ult i64 %offset, %size
  %in_hot = add i64 %offset, %base
  br i1 %is_hot, label %done, label %other
other:
  %has_tag = icmp slt i64 %word, 0
  br i1 %has_tag, label %slow, label %done, !prof !0
slow:
  %found = call i64 @farlane_pool_decode(i64 %word)
  br label %done
done:
  %address = phi i64 [ %in_hot, %entry ], [ %word, %other ], [ %found, %slow ]
  %pointer = inttoptr i64 %address to ptr
  ret ptr %pointer
}

; A pointer was loaded.
define ptr @farlane.loaded(ptr %raw) #0 {
  %word = ptrtoint ptr %raw to i64
  %pointer = call ptr @farlane.decode(i64 %word)
  ret ptr %pointer
}

; A pointer is cast to an integer, which is the same in every run.
define i64 @farlane.encode(ptr %pointer) #0 {
entry:
  %address = ptrtoint ptr %pointer to i64
  %origin = call i64 @farlane.hot(i64 0)
  %base = call i64 @farlane.hot(i64 1)
  %size = call i64 @farlane.hot(i64 2)
  %offset = sub i64 %address, %base
  %is_hot = icmp ult i64 %offset, %size
  %in_hot = add i64 %offset, %origin
  br i1 %is_hot, label %done, label %other
other:
  %is_in_zone = call i1 @farlane.is_in_zone(i64 %address)
  br i1 %is_in_zone, label %slow, label %done, !prof !0
slow:
  %found = call i64 @farlane_pool_encode(i64 %address)
  br label %done
done:
  %word = phi i64 [ %in_hot, %entry ], [ %address, %other ], [ %found, %slow ]
  ret i64 %word
}

; The difference of two such integers. Within one slot of addresses it needs no conversion.
define i64 @farlane.distance(ptr %to, ptr %from) #0 {
  %end = ptrtoint ptr %to to i64
  %start = ptrtoint ptr %from to i64
  %unlike = xor i64 %end, %start
  %is_far = icmp uge i64 %unlike, u0x1000000000
  br i1 %is_far, label %far, label %near, !prof !0
near:
  %plain = sub i64 %end, %start
  ret i64 %plain
far:
  %end_word = call i64 @farlane_pool_encode(i64 %end)
  %start_word = call i64 @farlane_pool_encode(i64 %start)
  %converted = sub i64 %end_word, %start_word
  ret i64 %converted
}

; A pointer is stored outside all pools. It stays an address, for code that was not compiled so.
define void @farlane.note(ptr %place, ptr %pointer) #0 {
  %address = ptrtoint ptr %pointer to i64
  %is_in_zone = call i1 @farlane.is_in_zone(i64 %address)
  %is_in_program = call i1 @farlane.is_in_range(i64 %address, i64 3)
  %is_in_library = call i1 @farlane.is_in_range(i64 %address, i64 5)
  %may_have_name = or i1 %is_in_program, %is_in_library
  %matters = or i1 %is_in_zone, %may_have_name
  br i1 %matters, label %slow, label %done
slow:
  call void @farlane_pool_note(ptr %place, i64 %address)
  br label %done
done:
  ret void
}

; The same for one that has got there unseen.
define void @farlane.note_field(ptr %place) #0 {
  %pointer = load ptr, ptr %place, align 1
  %frozen = freeze ptr %pointer
  call void @farlane.note(ptr %place, ptr %frozen)
  ret void
}

; What to store for a pointer, in a pool.
define ptr @farlane.kept(ptr %place, ptr %pointer, ptr %site) #0 {
entry:
  %address = ptrtoint ptr %pointer to i64
  %origin = call i64 @farlane.hot(i64 0)
  %base = call i64 @farlane.hot(i64 1)
  %size = call i64 @farlane.hot(i64 2)
  %offset = sub i64 %address, %base
  %is_hot = icmp ult i64 %offset, %size
  %in_hot = add i64 %offset, %origin
  br i1 %is_hot, label %done, label %other
other:
  %is_null = icmp eq i64 %address, 0
  br i1 %is_null, label %done, label %slow
slow:
  %found = call i64 @farlane_pool_keep(ptr %place, i64 %address, ptr %site)
  br label %done
done:
  %word = phi i64 [ %in_hot, %entry ], [ 0, %other ], [ %found, %slow ]
  %raw = inttoptr i64 %word to ptr
  ret ptr %raw
}

; What to store for a pointer, anywhere: the paper's storeP.
define ptr @farlane.stored(ptr %place, ptr %pointer, ptr %site) #0 {
  %is_in_pool = call i1 @farlane.points_in_zone(ptr %place)
  br i1 %is_in_pool, label %pool, label %outside
pool:
  %raw = call ptr @farlane.kept(ptr %place, ptr %pointer, ptr %site)
  ret ptr %raw
outside:
  call void @farlane.note(ptr %place, ptr %pointer)
  ret ptr %pointer
}

; Atomic operations compare bits, and clang makes integers of most. So they all use that form.
define ptr @farlane.stored_atomically(ptr %place, ptr %pointer, ptr %site) #0 {
  %is_in_pool = call i1 @farlane.points_in_zone(ptr %place)
  br i1 %is_in_pool, label %pool, label %outside
pool:
  %raw = call ptr @farlane.kept(ptr %place, ptr %pointer, ptr %site)
  ret ptr %raw
outside:
  %word = call i64 @farlane.encode(ptr %pointer)
  %converted = inttoptr i64 %word to ptr
  ret ptr %converted
}

define void @farlane.settle(ptr %place) #0 {
  %word = load atomic i64, ptr %place monotonic, align 8
  %is_in_zone = call i1 @farlane.is_in_zone(i64 %word)
  br i1 %is_in_zone, label %slow, label %done, !prof !0
slow:
  call void @farlane_pool_settle(ptr %place)
  br label %done
done:
  ret void
}

; An integer was loaded from where a pointer may have been stored, as in a union.
define i64 @farlane.number(ptr %place, i64 %word) #0 {
  %is_in_zone = call i1 @farlane.is_in_zone(i64 %word)
  br i1 %is_in_zone, label %slow, label %done, !prof !0
slow:
  %found = call i64 @farlane_pool_number(ptr %place, i64 %word)
  ret i64 %found
done:
  ret i64 %word
}

define i128 @farlane.numbers(ptr %place, i128 %both) #0 {
  %words = bitcast i128 %both to <2 x i64>
  %first = extractelement <2 x i64> %words, i32 0
  %second = extractelement <2 x i64> %words, i32 1
  %next = getelementptr i64, ptr %place, i64 1
  %low = call i64 @farlane.number(ptr %place, i64 %first)
  %high = call i64 @farlane.number(ptr %next, i64 %second)
  %half = insertelement <2 x i64> %words, i64 %low, i32 0
  %whole = insertelement <2 x i64> %half, i64 %high, i32 1
  %result = bitcast <2 x i64> %whole to i128
  ret i128 %result
}

; Bytes were copied. Those from a pool have references, which hold anywhere.
define void @farlane.copied(ptr %to, ptr %from, i64 %length, ptr %site) #0 {
  %is_from_pool = call i1 @farlane.points_in_zone(ptr %from)
  %is_short = icmp ult i64 %length, 8
  %is_plain = or i1 %is_from_pool, %is_short
  br i1 %is_plain, label %done, label %slow
slow:
  call void @farlane_pool_copied(ptr %to, ptr %from, i64 %length, ptr %site)
  br label %done
done:
  ret void
}

define void @farlane.copied_byte(ptr %to, ptr %from, ptr %site) #0 {
  %is_to_pool = call i1 @farlane.points_in_zone(ptr %to)
  %is_from_pool = call i1 @farlane.points_in_zone(ptr %from)
  %enters = icmp ugt i1 %is_to_pool, %is_from_pool
  br i1 %enters, label %slow, label %done
slow:
  call void @farlane_pool_inspect(ptr %to, ptr %site)
  br label %done
done:
  ret void
}

define i32 @farlane.compared(ptr %a, ptr %b, i64 %length, i32 %verdict) #0 {
  %is_a_in_pool = call i1 @farlane.points_in_zone(ptr %a)
  %is_b_in_pool = call i1 @farlane.points_in_zone(ptr %b)
  %is_across = xor i1 %is_a_in_pool, %is_b_in_pool
  %differ = icmp ne i32 %verdict, 0
  %is_long = icmp uge i64 %length, 8
  %may_matter = and i1 %is_across, %differ
  %matters = and i1 %may_matter, %is_long
  br i1 %matters, label %slow, label %done
slow:
  %found = call i32 @farlane_pool_compared(ptr %a, ptr %b, i64 %length, i32 %verdict)
  ret i32 %found
done:
  ret i32 %verdict
}

define void @farlane.qsort(ptr %items, i64 %count, i64 %size, ptr %compare) alwaysinline {
  call void @farlane_pool_qsort(ptr %items, i64 %count, i64 %size, ptr %compare)
  ret void
}

attributes #0 = { alwaysinline nounwind }
attributes #1 = { nounwind willreturn memory(inaccessiblemem: read) }
attributes #2 = { nounwind willreturn memory(inaccessiblemem: readwrite) }

!0 = !{!"branch_weights", i32 1, i32 1000}
