// SPDX-License-Identifier: GPL-2.0
#define pr_fmt(fmt) "bench: " fmt

#include <linux/kallsyms.h>
#include <linux/kdebug.h>
#include <linux/module.h>
#include <linux/sched.h>
#include <linux/sort.h>

#include "steps.h"

#ifdef CONFIG_X86_64

#define PLACES 32768

static struct place {
	unsigned long ip;
	unsigned long count;
} places[PLACES];

static struct task_struct *stepped;
static unsigned int places_used;

static int count_step(struct notifier_block *self, unsigned long event, void *data)
{
	struct pt_regs *regs = ((struct die_args *)data)->regs;
	unsigned int i;

	if (event != DIE_DEBUG || user_mode(regs))
		return NOTIFY_DONE;
	if (current != READ_ONCE(stepped)) {
		regs->flags &= ~X86_EFLAGS_TF;
		return NOTIFY_STOP;
	}
	if (places_used == PLACES)
		return NOTIFY_STOP;
	for (i = regs->ip % PLACES; places[i].ip && places[i].ip != regs->ip;)
		i = (i + 1) % PLACES;
	places_used += !places[i].ip;
	places[i].ip = regs->ip;
	places[i].count++;
	return NOTIFY_STOP;
}

static struct notifier_block notifier = { .notifier_call = count_step, .priority = INT_MAX };

int steps_open(void)
{
	memset(places, 0, sizeof(places));
	places_used = 0;
	return register_die_notifier(&notifier);
}

void steps_resume(void)
{
	preempt_disable();
	WRITE_ONCE(stepped, current);
	asm volatile("pushfq; orq %0, (%%rsp); popfq" :: "i" (X86_EFLAGS_TF) : "cc", "memory");
}

void steps_pause(void)
{
	/* The next step sees this, and clears the flag. */
	WRITE_ONCE(stepped, NULL);
	preempt_enable();
}

static int by_address(const void *a, const void *b)
{
	return cmp_int(((const struct place *)a)->ip, ((const struct place *)b)->ip);
}

int steps_close(const char *label)
{
	static char name[KSYM_SYMBOL_LEN], previous[KSYM_SYMBOL_LEN];
	unsigned long sum = 0;

	unregister_die_notifier(&notifier);
	if (places_used == PLACES)
		return -ENOSPC;
	sort(places, PLACES, sizeof(*places), by_address, NULL);
	for (const struct place *p = places + PLACES - places_used; p < places + PLACES; p++) {
		sprint_symbol_no_offset(name, p->ip);
		/* Without the module's name. */
		*strchrnul(name, ' ') = '\0';
		if (sum && strcmp(name, previous)) {
			pr_info("%s %s %lu\n", label, previous, sum);
			sum = 0;
		}
		strscpy(previous, name);
		sum += p->count;
	}
	pr_info("%s %s %lu\n", label, previous, sum);
	return 0;
}

#else

int steps_open(void)
{
	return -EOPNOTSUPP;
}

void steps_resume(void)
{
}

void steps_pause(void)
{
}

int steps_close(const char *label)
{
	return -EOPNOTSUPP;
}

#endif
