/* Two lanes of src/shared/link.hpp for Spin: a sender lends on lane IN to a forwarder, which lends the same buffer on
 * lane ON to a receiver. Rings and bells are link.pml's matter, so here a loan and its message are written in one step.
 *
 * The forwarder may keep the first message, lend it on, drop it, and trade its loan for a hold, in any order. A second
 * message, which it only keeps, uses the first one's loan and buffer again if the sender thinks that they are back. The
 * daemon can take a cached buffer back at any time. Any end may close, and any client die, before any of its steps.
 *
 * It checks that a message's bytes stay intact while the forwarder or the receiver has it; that the daemon believes
 * each such loan; and that all is freed once they have let go, with no help from an idle sender or forwarder.
 *
 * In the verifier's environment, SENT=1|2 is the number of messages, and EXITS=0 to 5 the most closings and deaths.
 * FAULT=1 to 8 leaves out one safeguard, and the check must then fail. */

hidden byte SENT, EXITS, FAULT;
#define NO_RELAY 1           /* The forwarder returns its loan when it drops what it has lent on. */
#define NO_PINS_FURTHER_ON 2 /* The daemon ends a relay and leaves it at that. */
#define NO_NUDGE 3           /* The forwarder does not tell the daemon that it has relayed a pinned loan. */
#define NO_SWEEP 4           /* The daemon does not notice that the loan it pins is relayed already. */
#define HOLD_NOT_LENT 5      /* A hold that replaces a loan does not count as lent. */
#define EARLY_UNPIN 6        /* A dead forwarder's pins go before its links close. */
#define NOT_SHARED 7         /* A pin leaves the buffer reusable in the sender's cache. */
#define ANY_POSITION 8       /* The forwarder returns a loan that has been used again since its relay was ended. */

/* Loans 0 and 1 are IN's, and ONWARD is ON's. There are two buffers, and the first message lies in 0. */
#define IN 0
#define ON 1
#define ONWARD 2
#define NONE 3
#define lane_of(l) ((l) / 2)
#define RETURNED 0
#define OUT 1
#define RELAYED 2
#define GONE 0
#define IN_USE 1
#define CACHED 2
#define RELEASED 3

/* The links. */
byte loan_position[3], loan_state[3], loan_buffer[3], second_loan, published[2], passed[2];
bool loan_pinned[3];
/* The sender's ledger, the forwarder's one hold, and the pool. */
byte hold[2], traded, bytes[2];
bool shared[2];
/* What the clients tell the daemon. An end is 2 * lane for its lender, and one more for its borrower. */
bool left[4], forwarder_dead, receiver_dead, nudged;
/* The daemon's own. */
byte pin_position[3], pin_buffer[3];
bool held[2], closed[2], busy;
/* The clients' own. The forwarder's are by message, and it is `between` two steps that follow each other unasked. */
byte borrowed[2] = NONE, second_buffer;
bool in_use[2], lent_on, between, sender_done, received;

#define state_at(l, position) (loan_position[l] == (position) -> loan_state[l] : RETURNED)
#define pin_on(l, b) (pin_position[l] != 0 && pin_buffer[l] == (b))
#define names(l, b) (!closed[lane_of(l)] && loan_state[l] != RETURNED && loan_buffer[l] == (b))
#define is_free(b) (!held[b] && !((b) == 0 && traded != GONE) && !pin_on(0, b) && !pin_on(1, b) && !pin_on(ONWARD, b))
#define is_intact(b, message) (bytes[b] == (message) && !is_free(b))
/* Broker::on_loan(). */
#define on_loan_in(b) (pin_on(0, b) || pin_on(1, b) || (names(0, b) || names(1, b)) && held[b])
#define on_loan_onward (pin_on(ONWARD, 0) || names(ONWARD, 0) && (traded != GONE || on_loan_in(0)))
/* A lender hears of it only between the daemon's events, and then forgets its loans. */
#define is_closed(lane) (closed[lane] && !busy)

inline lend(l, b) {
  published[lane_of(l)]++;
  loan_position[l] = published[lane_of(l)]; loan_state[l] = OUT; loan_pinned[l] = false; loan_buffer[l] = b
}

inline give_back(l, position) {
  if
  :: state_at(l, position) != RETURNED || FAULT == ANY_POSITION ->
     loan_state[l] = RETURNED; nudged = nudged || loan_pinned[l]
  :: else
  fi
}

/* To the daemon, one that dies is one that closes and then lets go of all. */
proctype sender() {
  byte b, l;
  {
    d_step { held[0] = true; bytes[0] = 1; hold[0] = IN_USE; lend(0, 0) }
    hold[0] = CACHED;
    if
    :: SENT == 2 ->
       l = (is_closed(IN) -> NONE : (state_at(0, 1) == RETURNED -> 0 : 1)); /* Sweep. */
       atomic { /* Allocate: from the cache, or else from the daemon. */
         if
         :: l != 1 && hold[0] == CACHED && !shared[0]
         :: !(l != 1 && hold[0] == CACHED && !shared[0]) && !busy ->
            b = (is_free(0) -> 0 : 1); held[b] = true; shared[b] = false
         fi;
         hold[b] = IN_USE; bytes[b] = 2
       }
       if
       :: d_step { l != NONE; lend(l, b); second_loan = l }
       :: l == NONE
       fi
    :: else
    fi
  } unless { left[0] }
  atomic { hold[b] = (hold[b] == IN_USE -> CACHED : hold[b]); sender_done = true; b = 0; l = 0 }
}

inline return_loan(m) {
  if
  :: borrowed[m] != NONE -> give_back(borrowed[m], m + 1); borrowed[m] = NONE
  :: else
  fi
}

inline release_if_unused() { traded = (traded == IN_USE && !in_use[0] -> RELEASED : traded) }

#define is_queued(lane) (!left[2 * (lane) + 1] && passed[lane] < published[lane])

proctype forwarder() {
  {
    do
    :: d_step { is_queued(IN) && passed[IN] == 0; passed[IN]++; borrowed[0] = 0; in_use[0] = true }
    :: d_step { in_use[0] && !left[2] && published[ON] == 0; lend(ONWARD, 0); lent_on = true }
    :: d_step { /* Drop the handle. */
         in_use[0];
         assert(is_intact(0, 1) && (busy || borrowed[0] == NONE || on_loan_in(0)));
         in_use[0] = false; release_if_unused(); between = true
       }
       d_step {
         if
         :: lent_on && borrowed[0] != NONE && FAULT != NO_RELAY ->
            loan_state[0] = loan_state[0] ^ 3; nudged = nudged || loan_pinned[0] && FAULT != NO_NUDGE
         :: else -> return_loan(0)
         fi;
         between = false
       }
    :: d_step { /* Sweep. A loan that has come back stays so, which makes one step as good as two. */
         lent_on && (loan_state[ONWARD] == RETURNED || is_closed(ON));
         lent_on = false;
         if
         :: !in_use[0] -> return_loan(0)
         :: else
         fi
       }
    :: d_step { /* Trade. The daemon's part is one step, since it reads only a loan that cannot change meanwhile. */
         borrowed[0] != NONE && !busy && on_loan_in(0);
         shared[0] = true; traded = IN_USE; between = true
       }
       release_if_unused();
       d_step { return_loan(0); between = false }
    :: d_step { /* The second message may have the loan of the first, whose relay the daemon has ended. */
         is_queued(IN) && passed[IN] == 1;
         if
         :: borrowed[0] == second_loan -> assert(!in_use[0]); return_loan(0)
         :: else
         fi;
         passed[IN]++; borrowed[1] = second_loan; second_buffer = loan_buffer[second_loan]; in_use[1] = true
       }
    :: d_step {
         in_use[1];
         assert(is_intact(second_buffer, 2) && (busy || on_loan_in(second_buffer)));
         in_use[1] = false; second_buffer = 0; return_loan(1)
       }
    od
  } unless {
    atomic { /* Forgetting all keeps the states few. */
      forwarder_dead -> borrowed[0] = NONE; borrowed[1] = NONE; second_buffer = 0;
      in_use[0] = false; in_use[1] = false; lent_on = false; between = false
    }
  }
}

proctype receiver() {
  {
    d_step { is_queued(ON); passed[ON]++; received = true }
    d_step { assert(is_intact(0, 1) && (busy || on_loan_onward)); give_back(ONWARD, 1); received = false }
  } unless { atomic { receiver_dead -> received = false } }
}

/* The daemon's steps follow those of src/broker/lifetime/loans.cpp. */

#define ANY 2
#define believed(l) (loan_position[l] <= last && ((l) == ONWARD -> on_loan_onward : on_loan_in(loan_buffer[l])))

/* A loan of buffer `b` or, for ANY, one up to position `last` that the daemon believes. */
#define is_wanted(l) (names(l, loan_buffer[l]) && (b == ANY -> believed(l) : loan_buffer[l] == b))

inline pin_if_wanted(l) {
  if
  :: d_step { is_wanted(l) && pin_position[l] != loan_position[l]; seen = loan_position[l]; named = loan_buffer[l] }
     d_step {
       loan_pinned[l] = true;
       if
       :: state_at(l, seen) != RETURNED ->
          pin_position[l] = seen; pin_buffer[l] = named;
          shared[named] = shared[named] || FAULT != NOT_SHARED;
          to_sweep = to_sweep || loan_state[l] == RELAYED && FAULT != NO_SWEEP
       :: else
       fi;
       seen = 0; named = 0
     }
  :: !is_wanted(l) || pin_position[l] == loan_position[l]
  fi
}

inline unpin(l) { pin_position[l] = 0; pin_buffer[l] = 0 }

#define unpin_if(l, condition) if :: (condition) -> unpin(l) :: else fi

inline unpin_beyond(lane, bound) {
  unpin_if(0, lane == IN && pin_position[0] > bound);
  unpin_if(1, lane == IN && pin_position[1] > bound);
  unpin_if(ONWARD, lane == ON && pin_position[ONWARD] > bound)
}

/* For end `e`. Once the link has closed, all that may still be used is pinned already. */
inline leave_link() {
  d_step { left[e] = true; b = ANY; last = (e % 2 == 0 -> 2 : passed[lane_of(e)]) }
  if
  :: lane_of(e) == IN -> pin_if_wanted(0); pin_if_wanted(1)
  :: else -> pin_if_wanted(ONWARD)
  fi;
  d_step { closed[lane_of(e)] = true; unpin_beyond(lane_of(e), last); b = 0; last = 0 }
}

#define is_relayed (pin_position[0] != 0 && state_at(0, pin_position[0]) == RELAYED)
#define unpin_if_returned(l) unpin_if(l, state_at(l, pin_position[l]) == RETURNED)

/* The relay's word changes only when the event is over, and then only if it is still the same. */
inline sweep_lanes() {
  if
  :: is_relayed ->
     if
     :: FAULT != NO_PINS_FURTHER_ON -> pin_if_wanted(ONWARD)
     :: else
     fi;
     d_step { unpin(0); loan_state[0] = (state_at(0, 1) == RELAYED -> RETURNED : loan_state[0]) }
  :: d_step { !is_relayed; unpin_if_returned(0) }
  fi;
  d_step { unpin_if_returned(1); unpin_if_returned(ONWARD); to_sweep = false; busy = false }
}

/* The forwarder need not have swept: it may be idle. */
#define all_have_let_go \
  (sender_done && !in_use[0] && !in_use[1] && !between && !received && !is_queued(IN) && !is_queued(ON))
#define daemon_is_idle (hold[0] != CACHED && hold[1] != CACHED && traded != RELEASED && !nudged)

/* The daemon. A client may pause anywhere, so an exit can wait until the daemon is ready to hear of it. */
init {
  byte exits, b, e, seen, named, last;
  bool to_sweep;
  c_code { SENT = atoi(getenv("SENT")); EXITS = atoi(getenv("EXITS")); FAULT = atoi(getenv("FAULT")); };
  atomic { run sender(); run forwarder(); run receiver() }
  do
  :: d_step { all_have_let_go && daemon_is_idle; assert(is_free(0) && is_free(1)) }
  :: if
     :: atomic { /* Revocation. */
          if
          :: hold[0] == CACHED -> b = 0
          :: hold[1] == CACHED -> b = 1
          fi;
          hold[b] = GONE; busy = true
        }
        pin_if_wanted(0); pin_if_wanted(1);
        d_step { held[b] = false; shared[b] = false; b = 0 }
     :: d_step { traded == RELEASED; busy = true }
        if
        :: FAULT != HOLD_NOT_LENT -> pin_if_wanted(ONWARD)
        :: else
        fi;
        traded = GONE
     :: d_step { nudged; nudged = false; to_sweep = true; busy = true }
     :: atomic { /* An end closes. A receiver that dies closes first. */
          exits < EXITS;
          if
          :: !left[0] -> e = 0
          :: !left[1] -> e = 1
          :: !left[2] -> e = 2
          :: !left[3] -> e = 3
          fi;
          exits++; left[e] = true; busy = true
        }
        leave_link();
        e = 0
     :: d_step { left[3] && !receiver_dead; receiver_dead = true; unpin_beyond(ON, 0) }
     :: atomic { /* The forwarder dies. Its ends go in the order in which it made them. */
          exits < EXITS && !forwarder_dead -> exits++; forwarder_dead = true; busy = true;
          unpin_beyond(IN, (FAULT == EARLY_UNPIN -> 0 : 2));
          if
          :: e = 1
          :: e = 2
          fi
        }
        leave_link();
        e = 3 - e;
        leave_link();
        d_step { unpin_beyond(IN, 0); traded = GONE; e = 0 }
     fi;
     if
     :: to_sweep -> sweep_lanes()
     :: d_step { !to_sweep; busy = false }
     fi
  od
}
