// Virtual functions, multiple and virtual bases, casts and exceptions.

#include <memory>
#include <stdexcept>
#include <typeinfo>
#include <vector>

#include "churn.h"

#ifdef REBUILT
// It moves the vtables and functions below.
struct Unrelated {
    virtual ~Unrelated() = default;
    virtual const char *text() { return "unrelated"; }
};
std::unique_ptr<Unrelated> unrelated[999] = {std::make_unique<Unrelated>()};
#endif

struct Shape {
    unsigned size = below(100);
    virtual ~Shape() = default;
    virtual unsigned area() const = 0;
};

struct Named {
    std::string name = word();
    virtual ~Named() = default;
    virtual std::string title() const { return name; }
};

struct Square : virtual Shape {
    unsigned area() const override { return size * size; }
};

struct Label : virtual Shape, Named {
    unsigned area() const override { return name.size(); }
};

namespace {
struct Sign : Square, Label {
    unsigned area() const override { return Square::area() + Label::area(); }
    std::string title() const override { throw std::out_of_range(name); }
};
} // namespace

struct State {
    std::vector<std::unique_ptr<Shape>> shapes;
    unsigned (Shape::*method)() const = &Shape::area;
};

static void *create() { return new State; }

static void extend(void *pointer)
{
    auto &shapes = static_cast<State *>(pointer)->shapes;
    for (int count = 0; count < 100; count++) {
        shapes.push_back(std::make_unique<Square>());
        shapes.push_back(std::make_unique<Label>());
        shapes.push_back(std::make_unique<Sign>());
        shapes.erase(shapes.begin() + below(shapes.size()));
    }
}

static void describe(void *pointer)
{
    const State &state = *static_cast<State *>(pointer);
    for (const auto &owner : state.shapes) {
        const Shape &shape = *owner;
        mix((shape.*state.method)());
        mix(typeid(shape) == typeid(Label));
        mix(dynamic_cast<const Square *>(&shape) != nullptr);
        try {
            mix(dynamic_cast<const Named &>(shape).title());
        } catch (const std::bad_cast &) {
            REQUIRE(dynamic_cast<const void *>(&shape) == dynamic_cast<const Square *>(&shape));
        } catch (const std::logic_error &error) {
            mix_text(error.what());
        }
    }
    show("classes");
}
