// The containers of libstdc++.

#include <deque>
#include <forward_list>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <sstream>
#include <unordered_map>
#include <variant>
#include <vector>

#include "churn.h"

using std::string;

struct Person {
    string name;
    std::shared_ptr<Person> parent;
    std::weak_ptr<Person> friend_;
};

struct State {
    std::vector<string> vector;
    std::deque<string> deque;
    std::list<string> list;
    std::forward_list<string> forward_list;
    std::set<string> set;
    std::multiset<string> multiset;
    std::map<string, string> map;
    std::unordered_map<string, string> unordered_map;
    std::vector<bool> bits;
    string text, line;
    std::wstring wide;
    std::vector<std::shared_ptr<Person>> people;
    std::vector<Person *> plain;
    std::unordered_map<Person *, unsigned> by_hash;
    std::map<Person *, unsigned> by_order;
    std::vector<std::variant<unsigned, string, std::unique_ptr<string>>> variants;
    std::vector<std::function<unsigned(unsigned)>> functions;
};

static unsigned doubled(unsigned number) { return 2 * number; }

static void *create() { return new State; }

static void add_people(State &state)
{
    for (unsigned index = 0; index < 300; index++) {
        auto person = index % 2 ? std::make_shared<Person>() : std::shared_ptr<Person>(new Person);
        person->name = word();
        state.people.push_back(person);
        person->friend_ = state.people[below(state.people.size())];
        if (index % 3 == 0) {
            person->parent = std::make_shared<Person>(Person{word(), state.people[0], {}});
            state.plain.push_back(person->parent.get());
            state.by_hash[state.plain.back()] = state.by_order[state.plain.back()] = below(100);
        }
    }
    for (int count = 0; count < 100; count++)
        if (auto person = state.people.begin() + 1 + below(state.people.size() - 1); !(*person)->parent)
            state.people.erase(person);
    std::sort(state.plain.begin(), state.plain.end(), [](auto a, auto b) { return a->name < b->name; });
}

static void extend(void *pointer)
{
    State &state = *static_cast<State *>(pointer);
    churn_sequence(state.vector);
    churn_sequence(state.deque);
    churn_sequence(state.list);
    churn_set(state.set);
    churn_set(state.multiset);
    churn_map(state.map);
    churn_map(state.unordered_map);
    std::sort(state.deque.begin(), state.deque.end());
    std::list<string> more{word(), word()};
    state.list.splice(somewhere(state.list), more);
    state.list.sort();
    state.list.reverse();
    state.map.merge(std::map<string, string>{{word(), word()}});
    for (int count = 0; count < 200; count++) {
        state.forward_list.push_front(word());
        state.bits.push_back(below(2));
        string more = word();
        state.text.insert(below(state.text.size() + 1), more);
        state.text.erase(below(state.text.size()), 3);
        state.wide += wchar_t(below(5000) + 1);
    }
    std::stringstream stream;
    stream << state.text << "\n";
    std::getline(stream, state.line);
    state.variants.emplace_back(below(100));
    state.variants.emplace_back(word());
    state.variants.emplace_back(std::make_unique<string>(word()));
    state.functions.emplace_back(doubled);
    state.functions.emplace_back([text = word()](unsigned number) { return number + text.size(); });
    add_people(state);
}

static void describe(void *pointer)
{
    const State &state = *static_cast<State *>(pointer);
    show_both_ways("vector", state.vector);
    show_both_ways("deque", state.deque);
    show_both_ways("list", state.list);
    show_forwards("forward_list", state.forward_list);
    show_both_ways("set", state.set);
    show_both_ways("multiset", state.multiset);
    show_both_ways("map", state.map);
    show_forwards("unordered_map", state.unordered_map);
    show_forwards("bits", state.bits);
    REQUIRE(state.text == state.line);
    mix(state.text);
    show_forwards("string", state.wide);
    for (const auto &person : state.people) {
        auto friend_ = person->friend_.lock();
        mix(std::pair{person->name + (friend_ ? friend_->name : ""), person.use_count()});
    }
    show("shared_ptr");
    for (Person *person : state.plain)
        mix(std::pair{person->name, state.by_hash.at(person) + state.by_order.at(person)});
    show("pointers as keys");
    for (const auto &variant : state.variants)
        mix(variant.index() == 0   ? std::to_string(std::get<0>(variant))
            : variant.index() == 1 ? std::get<1>(variant)
                                   : *std::get<2>(variant));
    for (const auto &function : state.functions)
        mix(function(7));
    show("variant and function");
}
