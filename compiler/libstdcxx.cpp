// The parts of libstdc++ that come compiled and follow pointers in their arguments. `farlane c++`
// builds this with the pass and links it in, where it takes the place of the library's own.

#include <cxxabi.h>
#include <dlfcn.h>
#include <pthread.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <istream>
#include <list>
#include <map>
#include <new>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

// Only code with the pass may allocate in a pool, so it has a `new` that other libraries do not see.

static void *allocate(std::size_t size, std::align_val_t align = {})
{
    for (;; std::get_new_handler()()) {
        if (void *object = align == std::align_val_t{} ? malloc(size) : aligned_alloc(size_t(align), size))
            return object;
        if (!std::get_new_handler())
            throw std::bad_alloc();
    }
}

template <class... Align> static void *allocate_or_null(std::size_t size, Align... align) noexcept
try {
    return allocate(size, align...);
} catch (const std::bad_alloc &) {
    return nullptr;
}

#define NEW(name, symbol)                                                                          \
    [[gnu::weak]] void *name(std::size_t size) { return allocate(size); }                          \
    [[gnu::weak]] void *name(std::size_t size, std::align_val_t align) { return allocate(size, align); } \
    [[gnu::weak]] void *name(std::size_t size, const std::nothrow_t &) noexcept { return allocate_or_null(size); } \
    [[gnu::weak]] void *name(std::size_t size, std::align_val_t align, const std::nothrow_t &) noexcept \
    {                                                                                              \
        return allocate_or_null(size, align);                                                      \
    }                                                                                              \
    __asm__(".hidden " symbol ", " symbol "St11align_val_t, " symbol "RKSt9nothrow_t, " symbol "St11align_val_tRKSt9nothrow_t");

NEW(operator new, "_Znwm")
NEW(operator new[], "_Znam")

// Red-black trees. A tree's header has the root as its parent, and the two ends as its children.

namespace {

using Node = std::_Rb_tree_node_base;
enum Side : bool { left, right };

Side operator!(Side side) { return side == left ? right : left; }
Node *&child(Node *node, Side side) { return side == left ? node->_M_left : node->_M_right; }
Side side_of(Node *node) { return node->_M_parent->_M_left == node ? left : right; }
bool is_red(const Node *node) { return node && node->_M_color == std::_S_red; }

// The header is red, and the root, which is also its own grandparent, is black.
bool is_header(Node *node)
{
    return is_red(node) && (!node->_M_parent || node->_M_parent->_M_parent == node);
}

Node *neighbour(Node *node, Side side)
{
    if (Node *next = child(node, side)) {
        while (Node *nearer = child(next, !side))
            next = nearer;
        return next;
    }
    while (node->_M_parent->_M_parent != node && child(node->_M_parent, side) == node)
        node = node->_M_parent;
    return node->_M_parent;
}

// Hangs `with`, which may be null, where `node` hangs.
void replace(Node *node, Node *with, Node &header)
{
    Node *parent = node->_M_parent;
    (parent == &header ? header._M_parent : child(parent, side_of(node))) = with;
    if (with)
        with->_M_parent = parent;
}

void adopt(Node *parent, Side side, Node *node)
{
    child(parent, side) = node;
    if (node)
        node->_M_parent = parent;
}

// Takes a node down to that side, and its other child up.
void rotate(Node *node, Side side, Node &header)
{
    Node *rising = child(node, !side);
    replace(node, rising, header);
    adopt(node, !side, child(rising, side));
    adopt(rising, side, node);
}

// The paths through one side of `parent` have a black node too few.
void repay(Node *parent, Side side, Node &header)
{
    while (parent != &header) {
        Node *sibling = child(parent, !side);
        if (is_red(sibling)) {
            std::swap(sibling->_M_color, parent->_M_color);
            rotate(parent, side, header);
        } else if (is_red(child(sibling, !side))) {
            child(sibling, !side)->_M_color = std::_S_black;
            std::swap(sibling->_M_color, parent->_M_color);
            return rotate(parent, side, header);
        } else if (is_red(child(sibling, side))) {
            std::swap(sibling->_M_color, child(sibling, side)->_M_color);
            rotate(sibling, !side, header);
        } else {
            sibling->_M_color = std::_S_red;
            if (std::exchange(parent->_M_color, std::_S_black) == std::_S_red)
                return;
            side = side_of(parent);
            parent = parent->_M_parent;
        }
    }
}

} // namespace

namespace std {

Node *_Rb_tree_increment(Node *node) noexcept { return neighbour(node, ::right); }

Node *_Rb_tree_decrement(Node *node) noexcept
{
    return is_header(node) ? node->_M_right : neighbour(node, ::left);
}

const Node *_Rb_tree_increment(const Node *node) noexcept
{
    return _Rb_tree_increment(const_cast<Node *>(node));
}

const Node *_Rb_tree_decrement(const Node *node) noexcept
{
    return _Rb_tree_decrement(const_cast<Node *>(node));
}

void _Rb_tree_insert_and_rebalance(bool is_left, Node *node, Node *parent, Node &header) noexcept
{
    *node = {_S_red, parent, nullptr, nullptr};
    if (parent == &header) {
        header._M_parent = header._M_left = header._M_right = node;
    } else {
        Side side = is_left ? ::left : ::right;
        child(parent, side) = node;
        if (child(&header, side) == parent)
            child(&header, side) = node;
    }
    while ((parent = node->_M_parent) != &header && is_red(parent)) {
        Side side = side_of(parent);
        Node *elder = parent->_M_parent, *uncle = child(elder, !side);
        if (is_red(uncle)) {
            parent->_M_color = uncle->_M_color = _S_black;
            elder->_M_color = _S_red;
            node = elder;
        } else if (side_of(node) != side) {
            rotate(node = parent, side, header);
        } else {
            swap(parent->_M_color, elder->_M_color);
            rotate(elder, !side, header);
        }
    }
    header._M_parent->_M_color = _S_black;
}

Node *_Rb_tree_rebalance_for_erase(Node *node, Node &header) noexcept
{
    for (Side end : {::left, ::right})
        if (child(&header, end) == node)
            child(&header, end) = neighbour(node, !end);

    // A node with two children leaves its place to the next, which has one at most.
    Node *leaving = node->_M_left && node->_M_right ? neighbour(node, ::right) : node;
    Node *orphan = leaving->_M_left ? leaving->_M_left : leaving->_M_right;
    Node *parent = leaving->_M_parent;
    Side side = side_of(leaving);
    bool was_red = is_red(leaving);
    replace(leaving, orphan, header);
    if (leaving != node) {
        replace(node, leaving, header);
        adopt(leaving, ::left, node->_M_left);
        adopt(leaving, ::right, node->_M_right);
        leaving->_M_color = node->_M_color;
        if (parent == node)
            parent = leaving;
    }
    if (orphan)
        orphan->_M_color = _S_black;
    else if (!was_red)
        repay(parent, side, header);
    return node;
}

} // namespace std

// Lists, which are rings.

using Link = std::__detail::_List_node_base;

static void join(Link *first, Link *second)
{
    first->_M_next = second;
    second->_M_prev = first;
}

void Link::_M_hook(Link *const next) noexcept
{
    join(next->_M_prev, this);
    join(this, next);
}

void Link::_M_unhook() noexcept { join(_M_prev, _M_next); }

void Link::_M_transfer(Link *const first, Link *const end) noexcept
{
    if (this == end || first == end)
        return;
    Link *last = end->_M_prev;
    join(first->_M_prev, end);
    join(_M_prev, first);
    join(last, this);
}

void Link::_M_reverse() noexcept
{
    for (Link *link = this; std::swap(link->_M_next, link->_M_prev), link->_M_prev != this;)
        link = link->_M_prev;
}

void Link::swap(Link &a, Link &b) noexcept
{
    if (&a == &b)
        return;
    Link spare;
    for (auto [from, to] : {std::pair{&a, &spare}, {&b, &a}, {&spare, &b}}) {
        to->_M_hook(from);
        from->_M_unhook();
    }
}

// Strings, and the streams that take or give them.

template class std::basic_string<char>;
template class std::basic_string<wchar_t>;
template class std::basic_stringbuf<char>;
template class std::basic_istringstream<char>;
template class std::basic_ostringstream<char>;
template class std::basic_stringstream<char>;
template class std::basic_ifstream<char>;
template class std::basic_ofstream<char>;
template class std::basic_fstream<char>;
template std::filebuf *std::filebuf::open(const std::string &, std::ios_base::openmode);
template std::string std::operator+(const char *, const std::string &);
template std::string std::operator+(char, const std::string &);
template std::string std::operator+(const std::string &, const std::string &);
template std::ostream &std::operator<<(std::ostream &, const std::string &);
template std::istream &std::getline(std::istream &, std::string &);

// Calls the library's own function, in one that has its name and signature.
#define ORIGINAL(function, symbol)                                                                 \
    [] {                                                                                           \
        static auto original = reinterpret_cast<decltype(&function)>(dlsym(RTLD_NEXT, symbol));    \
        return original;                                                                           \
    }()

#define STRING "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
#define GETLINE "_ZSt7getlineIcSt11char_traitsIcESaIcEERSt13basic_istreamIT_T0_ES7_RNSt7__cxx1112basic_stringIS4_S5_T1_EES4_"
#define EXTRACT "_ZStrsIcSt11char_traitsIcESaIcEERSt13basic_istreamIT_T0_ES7_RNSt7__cxx1112basic_stringIS4_S5_T1_EE"

namespace farlane {

// Has a string on the stack for a while, where its pointer is an address.
struct Lent : std::string {
    std::string &owner;
    explicit Lent(std::string &owner) : owner(owner) { swap(owner); }
    ~Lent() { swap(owner); }
};

std::istream &getline(std::istream &, std::string &, char) __asm__(GETLINE);
std::istream &getline(std::istream &in, std::string &line, char end)
{
    Lent lent(line);
    return ORIGINAL(getline, GETLINE)(in, lent, end);
}

std::istream &extract(std::istream &, std::string &) __asm__(EXTRACT);
std::istream &extract(std::istream &in, std::string &word)
{
    Lent lent(word);
    return ORIGINAL(extract, EXTRACT)(in, lent);
}

// The other exceptions are made by way of these.
#define CONSTRUCTOR(function, symbol)                                                              \
    void function(void *, const std::string &) __asm__(symbol);                                    \
    void function(void *error, const std::string &text)                                            \
    {                                                                                              \
        ORIGINAL(function, symbol)(error, std::string(text));                                      \
    }

CONSTRUCTOR(logic_error, "_ZNSt11logic_errorC1ERK" STRING)
CONSTRUCTOR(logic_error_base, "_ZNSt11logic_errorC2ERK" STRING)
CONSTRUCTOR(runtime_error, "_ZNSt13runtime_errorC1ERK" STRING)
CONSTRUCTOR(runtime_error_base, "_ZNSt13runtime_errorC2ERK" STRING)
CONSTRUCTOR(failure, "_ZNSt8ios_base7failureB5cxx11C1ERK" STRING)

} // namespace farlane

// A thread's function is an object with a vtable, made by `new` and so perhaps in a pool.

void std::thread::_M_start_thread(_State_ptr state, void (*)())
{
    auto run = [](void *state) -> void * {
        _State_ptr(static_cast<_State *>(state))->_M_run();
        return nullptr;
    };
    if (int error = pthread_create(&_M_id._M_thread, nullptr, run, state.get()))
        throw system_error(error, generic_category());
    state.release();
}

// dynamic_cast reads the vtables of an object's parts.

namespace {

using Class = abi::__class_type_info;

std::ptrdiff_t vtable_word(const char *object, std::ptrdiff_t offset)
{
    const char *vtable = *reinterpret_cast<const char *const *>(object);
    return *reinterpret_cast<const std::ptrdiff_t *>(vtable + offset);
}

struct Part {
    const Class *type;
    const char *at;

    // Visits itself and each of its bases, by each path, and says whether the path is public.
    template <class Visit> void walk(const Visit &visit, bool is_public = true) const
    {
        visit(*this, is_public);
        if (typeid(*type) == typeid(abi::__si_class_type_info)) {
            auto *derived = static_cast<const abi::__si_class_type_info *>(type);
            Part{derived->__base_type, at}.walk(visit, is_public);
        } else if (typeid(*type) == typeid(abi::__vmi_class_type_info)) {
            auto *derived = static_cast<const abi::__vmi_class_type_info *>(type);
            for (auto *base = derived->__base_info; base != derived->__base_info + derived->__base_count; base++) {
                auto offset = base->__is_virtual_p() ? vtable_word(at, base->__offset()) : base->__offset();
                Part{base->__base_type, at + offset}.walk(visit, is_public && base->__is_public_p());
            }
        }
    }

    bool has(Part base, bool publicly) const
    {
        bool has = false;
        walk([&](Part part, bool is_public) {
            has |= part.at == base.at && *part.type == *base.type && (is_public || !publicly);
        });
        return has;
    }

    // Its one part of a type that `fits`, or a part at null.
    template <class Fits> Part only(const Class *wanted, const Fits &fits) const
    {
        const char *found = nullptr;
        bool is_ambiguous = false;
        walk([&](Part part, bool) {
            if (*part.type == *wanted && fits(part)) {
                is_ambiguous |= found && found != part.at;
                found = part.at;
            }
        });
        return {wanted, is_ambiguous ? nullptr : found};
    }
};

} // namespace

void *abi::__dynamic_cast(const void *object, const Class *from, const Class *to, std::ptrdiff_t hint)
{
    // Only a pointer into a pool has a tag. The optimiser would test the address in its place.
    if (volatile auto word = reinterpret_cast<std::intptr_t>(object); word >= 0)
        return ORIGINAL(__dynamic_cast, "__dynamic_cast")(object, from, to, hint);
    Part source{from, static_cast<const char *>(object)};
    Part whole{reinterpret_cast<const Class *>(vtable_word(source.at, -8)), source.at + vtable_word(source.at, -16)};

    Part down = whole.only(to, [&](Part part) { return part.has(source, false); });
    if (down.at && down.has(source, true))
        return const_cast<char *>(down.at);
    Part across = whole.only(to, [](Part) { return true; });
    bool is_allowed = across.at && whole.has(source, true) && whole.has(across, true);
    return is_allowed ? const_cast<char *>(across.at) : nullptr;
}
