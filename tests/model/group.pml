/* A sender's work queue (client/src/channel/work_queue.hpp) for Spin, with three members. Each member can die before any
 * of its steps, and the sender hears of that at any later time. The rings and loans of the links are those of link.pml.
 *
 * It checks that a plain message is taken exactly once, unless the whole group has gone; that a request is taken at most
 * RETRIES times more than once, and its caller gets one whole answer or a failure, and no part twice; that what is passed
 * on stays in order; and that a buffer lives until its message has been taken, and is free in the end.
 *
 * In the verifier's environment, SENT=1 to 3 is the number of messages, REQUESTS has a bit for each that is a request,
 * and DEATHS and RETRIES are counts. FAULT=1 to 6 leaves out one safeguard, and the check must then fail. */

#define MEMBERS 3
#define MOST 3
#define at(member, index) ((member) * MOST + (index))
#define is_request(message) ((REQUESTS >> (message)) & 1)
#define NOBODY 255
#define BACKLOG 254

hidden byte SENT, REQUESTS, DEATHS, RETRIES, FAULT;

/* The links. A message has one part and then a last reply. */
byte ring[MEMBERS * MOST], published[MEMBERS], passed[MEMBERS];
byte replies[MEMBERS * MOST]; /* By position: 1 with the part, and 2 with the last reply. */
bool on_loan[MEMBERS * MOST];
/* The daemon's. */
bool dead[MEMBERS], closed[MEMBERS];
byte deaths;
/* The sender's. */
byte sent, owner[MOST] = NOBODY, position[MOST], retries_left[MOST], heard[MOST];
bool kept[MOST], removed[MEMBERS];
/* What the checks look at. */
byte taken[MOST], parts[MOST], outcomes[MOST];
bool dropped[MOST];

#define awaited(message) (is_request(message) && outcomes[message] == 0)
#define has_backlog (owner[0] == BACKLOG || owner[1] == BACKLOG || owner[2] == BACKLOG)
#define has_members (!removed[0] || !removed[1] || !removed[2])
#define place(message) at(owner[message], position[message])
#define is_given(message) (owner[message] < MEMBERS)
#define has_news(message) (is_given(message) && awaited(message) && heard[message] < replies[place(message)])
#define may_end(message)                                                                        \
  (kept[message] && is_given(message) && (FAULT == 1 || position[message] < passed[owner[message]]) && \
   !(awaited(message) && heard[message] == 0 && retries_left[message] > 0))

proctype member(byte self) {
  byte p;
  {
end:
    do
    :: atomic { passed[self] < published[self] -> p = at(self, passed[self]); passed[self]++; taken[ring[p]]++ }
       if
       :: is_request(ring[p]) -> replies[p] = 1; replies[p] = 2
       :: else
       fi;
       atomic { on_loan[p] = false; p = 0 }
    od
  } unless { dead[self] }
  /* The daemon closes its link. */
  atomic { for (p : at(self, 0) .. at(self, MOST - 1)) { on_loan[p] = false }; closed[self] = true }
}

proctype killer() {
end:
  do
  :: atomic { deaths < DEATHS && !dead[0] -> dead[0] = true; deaths++ }
  :: atomic { deaths < DEATHS && !dead[1] -> dead[1] = true; deaths++ }
  :: atomic { deaths < DEATHS && !dead[2] -> dead[2] = true; deaths++ }
  od
}

/* The loads only steer the choice, so any member may be chosen. */
inline choose() {
  if
  :: !removed[0] -> r = 0
  :: !removed[1] -> r = 1
  :: !removed[2] -> r = 2
  fi
}

inline lend(message) {
  choose();
  assert(kept[message]);
  for (i : 0 .. MOST - 1) { assert(i >= message || owner[i] != BACKLOG) }
  owner[message] = r; position[message] = published[r]; heard[message] = 0;
  ring[place(message)] = message; on_loan[place(message)] = !closed[r]; published[r]++
}

inline collect(message) {
  do
  :: has_news(message) ->
     heard[message]++;
     if
     :: heard[message] == 1 -> parts[message]++
     :: else -> outcomes[message]++
     fi
  :: else -> break
  od
}

inline give_up(message) {
  if
  :: awaited(message) -> outcomes[message]++
  :: else
  fi;
  kept[message] = false; owner[message] = NOBODY
}

inline take_back(message) {
  was_taken = position[message] < passed[r];
  if
  :: kept[message] && (!was_taken || awaited(message) && (heard[message] == 0 || FAULT == 3) && retries_left[message] > 0) ->
     retries_left[message] = retries_left[message] - (was_taken && FAULT != 4 -> 1 : 0);
     owner[message] = BACKLOG
  :: else -> give_up(message)
  fi
}

init {
  byte m, r, i;
  bool was_taken;
  c_code { SENT = atoi(getenv("SENT")); REQUESTS = atoi(getenv("REQUESTS")); DEATHS = atoi(getenv("DEATHS")); };
  c_code { RETRIES = atoi(getenv("RETRIES")); FAULT = atoi(getenv("FAULT")); };
  atomic { run member(0); run member(1); run member(2); run killer() }
  /* The sender. What a member has written stays so, which makes one step as good as several. */
  do
  :: atomic {
       sent < SENT && has_members && (!has_backlog || FAULT == 5) ->
       kept[sent] = true; retries_left[sent] = (is_request(sent) -> RETRIES : 0);
       lend(sent);
       sent++; r = 0; i = 0
     }
  :: atomic {
       has_backlog ->
       m = (owner[0] == BACKLOG -> 0 : (owner[1] == BACKLOG -> 1 : 2));
       if
       :: has_members -> lend(m)
       :: else -> dropped[m] = true; give_up(m)
       fi;
       m = 0; r = 0; i = 0
     }
  :: atomic { has_news(0) -> collect(0) }
  :: atomic { has_news(1) -> collect(1) }
  :: atomic { has_news(2) -> collect(2) }
  :: atomic { may_end(0) -> kept[0] = false }
  :: atomic { may_end(1) -> kept[1] = false }
  :: atomic { may_end(2) -> kept[2] = false }
  :: atomic { /* A member has left. With fault 6, it is only thought to have. */
       if
       :: (closed[0] || FAULT == 6) && !removed[0] -> r = 0
       :: closed[1] && !removed[1] -> r = 1
       :: closed[2] && !removed[2] -> r = 2
       fi;
       removed[r] = true;
       for (m : 0 .. MOST - 1) {
         if
         :: owner[m] == r ->
            if
            :: FAULT != 2 -> collect(m)
            :: else
            fi;
            /* An answer that was given whole must reach its caller. */
            assert(!awaited(m) || replies[place(m)] != 2);
            take_back(m)
         :: else
         fi
       }
       m = 0; r = 0; was_taken = false
     }
  :: timeout -> break
  od;
  for (m : 0 .. MOST - 1) {
    assert(!kept[m] && parts[m] <= 1);
    if
    :: m >= sent -> assert(m >= SENT || deaths == MEMBERS)
    :: m < sent && is_request(m) -> assert(outcomes[m] == 1 && taken[m] <= 1 + RETRIES && (taken[m] > 0 || dropped[m]))
    :: else -> assert(taken[m] + dropped[m] == 1)
    fi;
    assert(!dropped[m] || deaths == MEMBERS)
  }
  for (i : 0 .. MEMBERS * MOST - 1) { assert(!on_loan[i]) }
}
